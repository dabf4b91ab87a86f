"""A search that answers only the kind of question that it knows. Both files have one question on each line.

python examples/apps/retrieval.py known.txt new.txt
"""

import sys
from pathlib import Path

from sentence_transformers import SentenceTransformer

import rangead


def main(known: str, new: str, model: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    embedder, questions = SentenceTransformer(model), Path(known).read_text().splitlines()
    index = embedder.encode(questions, normalize_embeddings=True)
    guard = rangead.fit(embedder, questions)

    queries = Path(new).read_text().splitlines()
    vectors, report = guard(queries, normalize_embeddings=True)
    for query, vector, flagged in zip(queries, vectors, report.is_anomaly, strict=True):
        print("UNUSUAL" if flagged else questions[(index @ vector).argmax()], query, sep="\t")


if __name__ == "__main__":
    main(*sys.argv[1:])
