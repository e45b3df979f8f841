"""Draws what some masks show, from the attention weights."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
import typer

import fusedformer as ff


def main(out: Path = Path("masks.png")) -> None:
    blocks = torch.eye(4, dtype=torch.bool) | (torch.arange(4) == 0)
    masks = {
        "causal=True": ff.Mask(causal=True),
        "window=(3, 1)": ff.Mask(window=(3, 1)),
        "causal=True, q_offset=6": ff.Mask(causal=True, q_offset=6),
        "key_lengths=[11]": ff.Mask(key_lengths=torch.tensor([11])),
        "causal=True,\ncu_seqlens=[0, 4, 11, 14]": ff.Mask(causal=True, cu_seqlens=torch.tensor([0, 4, 11, 14])),
        "keep=any bool tensor": ff.Mask(keep=blocks.repeat_interleave(4, 0).repeat_interleave(4, 1)),
    }
    x = torch.zeros(1, 1, 16, 8)
    figure, axes = plt.subplots(2, 3, figsize=(7.5, 5.6), sharex=True, sharey=True, layout="constrained")
    for axis, (title, mask) in zip(axes.flat, masks.items(), strict=True):
        _, weights = ff.attention(x, x, x, mask, return_weights="mean")
        axis.pcolormesh(weights[0] > 0, cmap="Blues", vmin=-0.1, vmax=1.2, edgecolors="white", linewidth=0.5)
        axis.set(aspect=1, ylim=(16, 0), xticks=range(0, 17, 4), yticks=range(0, 17, 4))
        axis.set_title(title, fontsize=9, family="monospace")
    figure.supxlabel("key")
    figure.supylabel("query")
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    typer.run(main)
