"""Six pretrained models beside their fused selves: a line for each result, and an error if any differs.

python examples/pretrained.py                      # all six: 2.9 GB of downloads. Needs pillow
python examples/pretrained.py sentiment translate  # some of them
"""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import torch
import transformers as hf
import typer
from matplotlib import cbook
from PIL import Image

import fusedformer as ff

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REVIEWS = ["A warm, funny film that I would gladly watch again.", "Dull."]
ARTICLES = [
    "The town council voted on Monday to replace the old river bridge, which has been closed to lorries since "
    "engineers found cracks in two of its piers. The new bridge will cost 14 million pounds and should open in three "
    "years. Shop owners welcomed the decision, but some residents fear that the works will bring more traffic to the "
    "narrow streets nearby. A ferry will carry pedestrians and cyclists in the meantime.",
    "A school in the valley has won a national prize for a weather station that its pupils built from spare parts. "
    "Farmers now use its forecasts to plan their harvest.",
]

# Each task gives a model and a function that runs it, returning numbers and a readable result.
Task = tuple[Any, Callable[[], tuple[torch.Tensor, Any]]]


def embed() -> Task:
    name = "google-bert/bert-base-uncased"
    model = hf.AutoModel.from_pretrained(name).to(DEVICE)
    batch = hf.AutoTokenizer.from_pretrained(name)(REVIEWS, padding=True, return_tensors="pt").to(DEVICE)

    def run() -> tuple[torch.Tensor, Any]:
        real = batch.attention_mask[..., None]
        vectors = (model(**batch).last_hidden_state * real).sum(1) / real.sum(1)
        return vectors, f"cosine {torch.cosine_similarity(*vectors, dim=0):.2f}"

    return model, run


def sentiment() -> Task:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    pipeline = hf.pipeline("text-classification", name, device=DEVICE)

    def run() -> tuple[torch.Tensor, Any]:
        verdicts = pipeline(REVIEWS, batch_size=2)
        return torch.tensor([v["score"] for v in verdicts]), [v["label"] for v in verdicts]

    return pipeline.model, run


def generating(model: Any, tokenizer: Any, **arguments: Any) -> Task:
    def run() -> tuple[torch.Tensor, Any]:
        out = model.generate(**arguments, output_logits=True, return_dict_in_generate=True)
        return out.logits[0], tokenizer.batch_decode(out.sequences, skip_special_tokens=True)

    return model, run


def text_to_text(name: str, texts: list[str], **options: Any) -> Task:
    model, tokenizer = hf.AutoModelForSeq2SeqLM.from_pretrained(name).to(DEVICE), hf.AutoTokenizer.from_pretrained(name)
    return generating(model, tokenizer, **tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE), **options)


def summarize() -> Task:
    return text_to_text("facebook/bart-large-cnn", ARTICLES, min_length=10, max_length=32)  # with four beams


def translate() -> Task:
    sentences = ["The house by the river is very old.", "Thank you."]
    prompts = [f"translate English to French: {sentence}" for sentence in sentences]
    return text_to_text("google-t5/t5-small", prompts, max_new_tokens=24)


def classify() -> Task:
    model = hf.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224").to(DEVICE)
    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((224, 224))
    pixels = torch.tensor(np.array(photo), device=DEVICE).permute(2, 0, 1)[None] / 127.5 - 1

    def run() -> tuple[torch.Tensor, Any]:
        logits = model(pixels).logits
        return logits, model.config.id2label[int(logits.argmax())]

    return model, run


def transcribe() -> Task:
    name = "openai/whisper-tiny"
    model = hf.AutoModelForSpeechSeq2Seq.from_pretrained(name).to(DEVICE)
    processor = hf.AutoProcessor.from_pretrained(name)
    seconds = np.arange(48000) / 16000
    melody = 0.3 * np.sin(2 * np.pi * 220 * 2 ** (np.floor(seconds * 4) / 12) * seconds)  # put speech here
    features = processor(melody, sampling_rate=16000, return_tensors="pt").input_features.to(DEVICE)
    return generating(model, processor, input_features=features, language="en", max_new_tokens=8)


TASKS = {task.__name__: task for task in (embed, sentiment, summarize, translate, classify, transcribe)}


@torch.no_grad()
def compare(name: str) -> bool:
    model, run = TASKS[name]()
    expected, expected_result = run()
    ff.fuse(model, drop_padding=name in ("embed", "sentiment"))
    with ff.backend("triton" if DEVICE == "cuda" else "auto"), ff.record_paths() as paths:  # even on so few tokens
        numbers, result = run()
    error = float((numbers - expected).abs().max() / expected.abs().max())
    same = result == expected_result and error < 1e-4
    on_kernels = sum(path.backend == "triton" for path in paths)
    print(f"{name}: {'same' if same else 'DIFFERENT'}, relative error {error:.1e}, ", end="")
    print(f"{on_kernels} of {len(paths)} fused calls on Triton\n    {result}")
    return same


def main(tasks: Annotated[list[str] | None, typer.Argument(help=f"Any of: {', '.join(TASKS)}.")] = None) -> None:
    if unknown := set(tasks or ()) - set(TASKS):
        raise typer.BadParameter(f"{', '.join(unknown)} is not one of {', '.join(TASKS)}")
    hf.logging.set_verbosity_error()
    outcomes = [compare(name) for name in tasks or TASKS]
    if not all(outcomes):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
