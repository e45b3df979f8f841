"""Streams text from a pretrained GPT-2 or Llama. Needs the `huggingface` extra."""

import torch
import typer
from transformers import AutoTokenizer, TextStreamer

import fusedformer as ff


def main(
    prompt: str = "The best way to learn a language is",
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    tokens: int = 40,
    temperature: float = 0.0,
) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = ff.models.CausalLM.from_pretrained(name, dtype=torch.float32).to(device)

    ids, printer = tokenizer.encode(prompt), TextStreamer(tokenizer, skip_special_tokens=True)
    printer.put(torch.tensor(ids))
    for step in model.stream([ids], max_new_tokens=tokens, temperature=temperature):
        printer.put(torch.tensor(step))
    printer.end()


if __name__ == "__main__":
    typer.run(main)
