"""A mini Transformer learns to continue 1 2 3 4 5 with 6."""

import argparse
from typing import Literal

import torch
import torch.nn.functional as F
from rich.progress import track

import fusedformer as ff

NUMBERS = 20


def main(steps: int = 150, attention: Literal["softmax", "linear"] = "softmax") -> list[int]:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = ff.models.Config(vocab_size=NUMBERS, d_model=32, num_heads=2, num_layers=2, d_ff=64, attention=attention)
    model = ff.models.CausalLM(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    for _ in track(range(steps), "Training"):
        # Runs that count up or down, so that the last number alone does not give the next.
        first, stride = torch.randint(NUMBERS, (32, 1)), torch.randint(2, (32, 1)) * 2 - 1
        runs = ((first + stride * torch.arange(9)) % NUMBERS).to(device)
        loss = F.cross_entropy(model(runs[:, :-1]).flatten(0, 1), runs[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    results = model.generate([[1, 2, 3, 4, 5], [9, 8, 7, 6, 5]], max_new_tokens=1)
    for *prompt, answer in results:
        print(*prompt, "->", answer)
    return [result[-1] for result in results]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attention", choices=["softmax", "linear"], default="softmax")
    main(**vars(parser.parse_args()))
