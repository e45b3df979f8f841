"""What `ff.quantize` costs four pretrained models in accuracy, beside their own float32 results.

python examples/quantized_accuracy.py                       # on the prose of Python's language reference
python examples/quantized_accuracy.py --text reviews.txt    # on your own text, with one sentence on each line
"""

import copy
import math
import re
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
import typer
from torch import Tensor
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import fusedformer as ff

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, WINDOW = 32, 512


def language_reference() -> list[str]:
    """Its sentences of plain prose, without examples or grammar rules."""
    paragraphs = [" ".join(p.split()) for text in topics.values() for p in text.split("\n\n") if p[:1].isalpha()]
    sentences = (sentence for paragraph in paragraphs for sentence in re.split(r"(?<=\.) (?=[A-Z])", paragraph))
    return list(dict.fromkeys(s for s in sentences if 40 < len(s) < 200 and re.fullmatch(r"[\w ,;:()'\u2019-]+\.", s)))


def batches(tokenizer: Any, sentences: list[str]) -> list[Any]:
    parts = [sentences[start : start + BATCH] for start in range(0, len(sentences), BATCH)]
    return [tokenizer(part, padding=True, truncation=True, return_tensors="pt").to(DEVICE) for part in parts]


def embeddings(model: Any, tokenizer: Any, sentences: list[str]) -> Tensor:
    """The mean over each sentence's tokens, up to a factor."""
    inputs = batches(tokenizer, sentences)
    return torch.cat([(model(**x).last_hidden_state * x["attention_mask"][..., None]).sum(1) for x in inputs])


def labels(model: Any, tokenizer: Any, sentences: list[str]) -> Tensor:
    return torch.cat([model(**x).logits.argmax(-1) for x in batches(tokenizer, sentences)])


def losses(model: Any, tokenizer: Any, sentences: list[str]) -> Tensor:
    """Of each token, in windows of the running text."""
    tokens = tokenizer(" ".join(sentences), return_tensors="pt", verbose=False)["input_ids"].to(DEVICE)
    windows = tokens.split(WINDOW, 1)
    return torch.cat([F.cross_entropy(model(x).logits[0, :-1], x[0, 1:], reduction="none") for x in windows])


def cosines(ours: Tensor, exact: Tensor) -> str:
    found = F.cosine_similarity(ours, exact)
    return f"cosine {found.mean():.5f} on average and {found.min():.5f} at least, over {len(found)} sentences"


def agreement(ours: Tensor, exact: Tensor) -> str:
    return f"the same label for {(ours == exact).sum()} of {len(exact)} sentences"


def perplexity(ours: Tensor, exact: Tensor) -> str:
    after, before = math.exp(ours.mean()), math.exp(exact.mean())
    return f"perplexity {before:.2f} to {after:.2f}, {after / before - 1:+.2%}, over {len(exact)} tokens"


# Each model's loader, what it computes, how that is judged, and its share of the sentences.
MODELS: dict[str, tuple[Any, Callable[..., Tensor], Callable[..., str], float]] = {
    "sentence-transformers/all-MiniLM-L6-v2": (AutoModel, embeddings, cosines, 1),
    "google-bert/bert-base-uncased": (AutoModel, embeddings, cosines, 0.25),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        AutoModelForSequenceClassification,
        labels,
        agreement,
        1,
    ),
    "HuggingFaceTB/SmolLM2-135M": (AutoModelForCausalLM, losses, perplexity, 0.5),
}


def main(text: Path | None = None, sentences: int = 500, only: str = "") -> None:
    """Print a line for each scheme and each model whose name holds `only`."""
    lines = language_reference() if text is None else [line for line in text.read_text().splitlines() if line.strip()]
    for name, (loader, run, judge, share) in MODELS.items():
        if only in name:
            model, tokenizer = loader.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
            chosen = lines[: math.ceil(share * sentences)]
            with torch.inference_mode():
                exact = run(model.to(DEVICE), tokenizer, chosen)
            for scheme in "fp8", "int8-weights":
                quantized = ff.quantize(copy.deepcopy(model), scheme, drop_padding=run is not losses)
                with torch.inference_mode():
                    print(f"{name}, {scheme}: {judge(run(quantized, tokenizer, chosen), exact)}", flush=True)


if __name__ == "__main__":
    typer.run(main)
