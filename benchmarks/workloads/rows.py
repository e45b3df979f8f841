"""The scoreboard: each row's work, its cases, and the ratios that it aims for."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusedformer.benchmarks.workloads.attention import Attention, Decode
from fusedformer.benchmarks.workloads.blocks import AddNorm, Experts, FeedForward
from fusedformer.benchmarks.workloads.generation import FusedGenerate, Generate
from fusedformer.benchmarks.workloads.huggingface import T5, Bert
from fusedformer.benchmarks.workloads.masks import SCOREBOARD_MASKS
from fusedformer.benchmarks.workloads.stacks import Encoder, Seq2Seq
from fusedformer.benchmarks.workloads.work import Work


class Row:
    """Every one of `works` under every combination of the `axes`, which are fields of the work."""

    def __init__(self, about: str, targets: tuple[float, ...], *works: Work, **axes: Sequence[Any]) -> None:
        self.about = about
        self.targets = targets  # times the default and, if given, times the best peer
        self.cases: list[Work] = []
        checkerboard = []
        for work, *picks in itertools.product(works, *(enumerate(values) for values in axes.values())):
            self.cases.append(replace(work, **{name: value for name, (_, value) in zip(axes, picks, strict=True)}))
            if sum(index for index, _ in picks) % 2 == 0:
                checkerboard.append(self.cases[-1])
        # Half of a large row, in which any two settings still meet.
        self.half = checkerboard if len(self.cases) >= 8 else self.cases


BOTH = (False, True)
DIMS = (64, 128)
DENSE = {"mask": ("none", "causal"), "length": (512, 2048, 8192, 16384), "train": BOTH}
PADDED = Encoder(batch=64, length=512, mask="padding")

# fmt: off
ROWS = {
    "encoder-padded": Row("Encoder inference, 64 ragged to 512", (2, 2), PADDED),
    "encoder-full": Row("Encoder inference, 32 x 512", (1.5, 1.2), Encoder(batch=32, length=512)),
    "encoder-latency": Row(
        "Encoder inference, 1 x 128 and 8 ragged to 128, with our CUDA graphs", (3, 1.3),
        Encoder(batch=1, length=128, cuda_graphs=True), Encoder(batch=8, length=128, mask="padding", cuda_graphs=True),
    ),
    "encoder-fp32": Row("Encoder inference, 64 ragged to 512, float32", (2, 2), replace(PADDED, dtype="fp32")),
    "encoder-train": Row(
        "Encoder training, 64 ragged to 512, autocast, dropout 0.1", (3, 2), replace(PADDED, train=True, dropout=0.1)
    ),
    "encoder-window": Row(
        "Encoder inference, 2 x 8192, a ±128 window as a mask tensor", (5, 1.3),
        Encoder(batch=2, length=8192, mask="window"),
    ),
    "seq2seq-train": Row(
        "6+6 layers of width 512, 128 ragged to 128, autocast, dropout 0.1", (2.5, 1.5),
        Seq2Seq(batch=128, length=128, layers=6, width=512, heads=8, hidden=2048, train=True, dropout=0.1),
    ),
    "generate": Row(
        "1.2B Llama, batch 1 and 32, 512 prompt tokens and 1 or 128 new", (4, 1.3),
        Generate(), batch=(1, 32), new=(1, 128),
    ),
    "mask-fresh": Row(
        "Attention forward, a new mask tensor each call", (3, 2),
        Attention(fresh=True), mask=SCOREBOARD_MASKS, length=(1024, 4096), head_dim=DIMS,
    ),
    "mask-reused": Row(
        "Attention training, masks prepared once", (4, 1.2),
        Attention(train=True), mask=SCOREBOARD_MASKS, length=(4096, 16384), head_dim=DIMS,
    ),
    "mask-dropout": Row(
        "Attention training, masks prepared once, dropout 0.1", (4, 3),
        Attention(train=True, dropout=0.1), mask=SCOREBOARD_MASKS, length=(2048, 8192), head_dim=DIMS,
    ),
    "bias-train": Row(
        "Attention training with a trainable bias and padding", (2, 2),
        Attention(train=True, bias=True, mask="padding"), length=(512, 2048), head_dim=DIMS,
    ),
    "attention-fp32": Row(
        "Attention in float32, full and causal, length 2048", (2, 2),
        Attention(dtype="fp32"), mask=("none", "causal"), head_dim=DIMS, train=BOTH,
    ),
    "dense-64": Row("Attention, full and causal, head dim 64", (1, 1), Attention(head_dim=64), **DENSE),
    "dense-128": Row("Attention, full and causal, head dim 128", (1, 1), Attention(head_dim=128), **DENSE),
    "decode-attention": Row(
        "One query against ragged caches, 32/8 heads of 128", (2, 1.2),
        Decode(batch=32, length=4096, heads=32, kv_heads=8, head_dim=128),
        Decode(batch=1, length=65536, heads=32, kv_heads=8, head_dim=128),
    ),
    "feed-forward": Row(
        "GELU 768 to 3072 and SwiGLU 2048 to 5632, 16k tokens", (1.2, 1.15),
        FeedForward(), FeedForward(width=2048, hidden=5632, gated=True), train=BOTH,
    ),
    "experts": Row(
        "Top 8 of 64 SwiGLU experts, 2048 to 768, 8k tokens", (2, 1.3), Experts(tokens=8192, width=2048), train=BOTH
    ),
    "add-norm": Row(
        "Residual, dropout 0.1 and LayerNorm, 32k tokens", (2, 1.1),
        AddNorm(tokens=32768, dropout=0.1), width=(768, 4096), train=BOTH,
    ),
    "hf-bert": Row("Hugging Face BERT inference, 64 ragged to 512", (2,), Bert(batch=64, length=512)),
    "hf-bert-train": Row(
        "Hugging Face BERT training, 64 ragged to 512, autocast, dropout 0.1", (2,),
        Bert(batch=64, length=512, train=True, dropout=0.1),
    ),
    "hf-t5-train": Row(
        "Hugging Face T5-base training, 32 ragged to 512 and 128, autocast, dropout 0.1", (2,),
        T5(batch=32, length=512, train=True, dropout=0.1),
    ),
    "hf-llama-generate": Row(
        "Hugging Face Llama 1.2B, 8 left-padded prompts to 512 and 32 new tokens", (1,), FusedGenerate(batch=8, new=32)
    ),
}
# fmt: on
