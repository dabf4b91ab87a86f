"""A guard for texts, with a sentence embedder that it names and opens itself."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from rangead.apps.app import App
from rangead.apps.monitor import AppMonitor
from rangead.apps.source import AppSource
from rangead.fitting import Fitted
from rangead.format import archive
from rangead.models.saved import Texts
from rangead.support.atomic import PathLike
from rangead.support.extras import require


class TextSource(AppSource):
    kind = "texts"

    def __init__(self, app: App, texts: Texts) -> None:
        super().__init__(app, texts.entry)
        self.texts = texts

    @property
    def saved(self) -> Any:
        return self.texts

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.app, self.texts)


class TextMonitor(AppMonitor):
    """What `rangead fit --model EMBEDDER` saves."""

    source: TextSource

    @classmethod
    def of_texts(cls, name: str, texts: Iterable[str], column: str | None, **options: Any) -> Self:
        name = str(Path(name).resolve()) if Path(name).is_dir() else name
        with AppMonitor.fit(_embedder(name), texts, **options) as plain:
            source, *rest = vars(plain.fitted).values()
        return cls(Fitted(TextSource(source.app, Texts(source.entry, name, column)), *rest))

    @classmethod
    def load(cls, path: PathLike, model: Any = None, call: Any = None) -> Self:
        """As `rangead.load`. `model` says where the model is now, if it has moved."""
        saved, *rest = archive.read(path, TextSource.kind)
        source = TextSource(App(_embedder(str(model or saved.model))), saved)
        source.check_saved(source.model, source.plan, path)
        return cls(Fitted(source, *rest))


def _embedder(name: str) -> Any:
    require("texts", "sentence_transformers")
    from sentence_transformers import SentenceTransformer

    try:
        return SentenceTransformer(name, trust_remote_code=False).eval()
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot open the sentence embedder {name!r}: {str(error).splitlines()[0]}") from error
