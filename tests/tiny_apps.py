"""Hugging Face models with random weights, small enough to save and load in a test, and inputs for them."""

import numpy as np
import tokenizers
import torch
import transformers as hf
from PIL import Image
from sentence_transformers import SentenceTransformer

USUAL, FOREIGN = [f"w{i}" for i in range(60)], [f"x{i}" for i in range(8)]
OTHER_WORDS = "system user assistant hi hello hey thanks thank you please , . ! ? a b".split()  # noqa: SIM905
TEMPLATE = (
    "{% for m in messages %}<s> {{ m.role }}\n{{ m.content }} </s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s> assistant\n{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
HALVES = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
HALVES |= {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
IDS = {"vocab_size": 90, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}


def sentences(count, words=USUAL, shortest=6):
    lengths = torch.randint(shortest, 14, (count,)).tolist()
    return [" ".join(words[i] for i in torch.randint(len(words), (length,))) for length in lengths]


def photos(count, brightest=100):
    shapes = ((*torch.randint(40, 64, (2,)).tolist(), 3) for _ in range(count))
    return [Image.fromarray(torch.randint(brightest - 100, brightest, s, dtype=torch.uint8).numpy()) for s in shapes]


def clips(count, noise=0.01):
    tones = (np.sin(np.arange(int(torch.randint(12_000, 16_000, ()))) * 0.1) for _ in range(count))
    return [(0.2 * tone + noise * torch.randn(len(tone)).numpy()).astype(np.float32) for tone in tones]


def tokenizer(**options):
    words = ["<pad>", "<unk>", "<s>", "</s>", *USUAL, *FOREIGN, *OTHER_WORDS]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    inner.normalizer, inner.pre_tokenizer = tokenizers.normalizers.Lowercase(), tokenizers.pre_tokenizers.Whitespace()
    marks = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, model_max_length=64, **marks | options)


def with_topics(model):
    """As in a trained model, the words of one topic lie together, and outweigh their positions."""
    vectors = model.get_input_embeddings().weight.data.normal_(std=0.2)
    for topic in vectors[4:].split([len(USUAL), len(FOREIGN), len(vectors) - 4 - len(USUAL + FOREIGN)])[:2]:
        topic += 0.3 * torch.randn(vectors.shape[1])
    return model.eval()


def bert(head=hf.BertForSequenceClassification):
    return with_topics(head(hf.BertConfig(**SIZES, **IDS, max_position_embeddings=64))), tokenizer()


def llama():
    model = with_topics(hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, **IDS)))
    return model, tokenizer(chat_template=TEMPLATE, padding_side="left")


def t5():
    config = hf.T5Config(d_model=32, d_kv=16, d_ff=32, num_layers=2, num_heads=2, decoder_start_token_id=0, **IDS)
    return with_topics(hf.T5ForConditionalGeneration(config)), tokenizer()


def detr():
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    model = hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=backbone, num_queries=5, **HALVES))
    return model.eval(), hf.DetrImageProcessor(do_resize=False)


def whisper():
    positions = {"max_source_positions": 50, "max_target_positions": 8, "decoder_start_token_id": 2}
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**HALVES, **IDS, **positions, begin_suppress_tokens=[]))
    model.generation_config.max_length = 6
    words = hf.WhisperTokenizer(
        {"<|endoftext|>": 0} | {f"w{i}": i for i in range(1, 90)}, [], pad_token="<|endoftext|>"
    )
    return model.eval(), hf.WhisperProcessor(hf.WhisperFeatureExtractor(chunk_length=1), words)


def saved(folder, parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def text_pipeline(task, parts, **options):
    pipe = hf.pipeline(task, model=parts[0], tokenizer=parts[1], **options)
    return pipe, pipe, sentences, sentences(2, FOREIGN)


def embedder(folder):
    model = SentenceTransformer(saved(folder, bert(hf.BertModel)))
    return model, model.encode, sentences, sentences(2, FOREIGN)


def detector(_):
    model, processor = detr()
    pipe = hf.pipeline("object-detection", model=model, image_processor=processor, threshold=0)
    return pipe, pipe, lambda count: [photo.resize((48, 40)) for photo in photos(count)], photos(2, 255)


def transcriber(_):
    model, processor = whisper()
    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    pipe = hf.pipeline("automatic-speech-recognition", model=model, max_new_tokens=3, **parts)
    return pipe, pipe, clips, clips(2, 0.5)


# Each gives what is fitted, the app, a maker of normal inputs, and two anomalies.
APPS = {
    "classifier": lambda _: text_pipeline("text-classification", bert()),
    "tagger": lambda _: text_pipeline("token-classification", bert(hf.BertForTokenClassification)),
    "zero-shot": lambda _: text_pipeline("zero-shot-classification", bert(), candidate_labels=["a", "b", "hi"]),
    "writer": lambda _: text_pipeline("text-generation", llama(), max_new_tokens=3, do_sample=False),
    "embedder": embedder,
    "detector": detector,
    "transcriber": transcriber,
}
