"""The scoreboard: each workload's description, its cases, and the speedups that it aims for."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusedformer.benchmarks.workloads.attention import Attention, Decode
from fusedformer.benchmarks.workloads.blocks import AddNorm, Experts, FeedForward
from fusedformer.benchmarks.workloads.eight_bit import EncoderFp8, GenerateInt8, ModernBertFp8, Qwen3Fp8
from fusedformer.benchmarks.workloads.fine_tuning import FineTune
from fusedformer.benchmarks.workloads.generation import FusedGenerate, Generate
from fusedformer.benchmarks.workloads.huggingface import T5, Bert, MiniLM, ModernBert, Qwen3
from fusedformer.benchmarks.workloads.linear_attention import LinearAttention
from fusedformer.benchmarks.workloads.loss import Loss
from fusedformer.benchmarks.workloads.mask_functions import MaskFunction
from fusedformer.benchmarks.workloads.masks import SCOREBOARD_MASKS
from fusedformer.benchmarks.workloads.paged import PagedDecode
from fusedformer.benchmarks.workloads.serving import Serve
from fusedformer.benchmarks.workloads.stacks import Encoder, Seq2Seq
from fusedformer.benchmarks.workloads.work import Work


class Workload:
    """Its cases are each of `works` under every combination of the `axes`, which are fields of the work."""

    def __init__(self, about: str, targets: tuple[float, float], *works: Work, **axes: Sequence[Any]) -> None:
        self.about = about
        self.targets = targets  # speedups over the default and over the best peer
        self.cases: list[Work] = []
        checkerboard = []
        for work, *picks in itertools.product(works, *(enumerate(values) for values in axes.values())):
            self.cases.append(replace(work, **{name: value for name, (_, value) in zip(axes, picks, strict=True)}))
            if sum(index for index, _ in picks) % 2 == 0:
                checkerboard.append(self.cases[-1])
        # `--half` runs these. Any two values of different axes still meet in one of them.
        self.half = checkerboard if len(self.cases) >= 8 else self.cases


BOTH = (False, True)
DIMS = (64, 128)
DENSE = {"mask": ("none", "causal"), "length": (512, 2048, 8192, 16384), "train": BOTH}
CACHES: list[dict[str, Any]] = [
    {"batch": batch, "length": length, "heads": 32, "kv_heads": 8, "head_dim": 128}
    for batch, length in [(32, 4096), (1, 65536)]
]
GRAPHED_TRAINING: dict[str, Any] = {"train": True, "dropout": 0.1, "cuda_graphs": True}
PADDED = Encoder(batch=64, length=512, mask="padding")

# fmt: off
WORKLOADS = {
    "encoder-padded": Workload("Encoder inference on 64 padded sequences of up to 512 tokens", (2.5, 1.45), PADDED),
    "encoder-full": Workload(
        "Encoder inference on 32 sequences of 512 tokens, with no padding", (1.35, 1.2), Encoder(batch=32, length=512)
    ),
    "encoder-latency": Workload(
        "Encoder inference on 1 or 8 sequences of up to 128 tokens, with our CUDA graphs", (12, 1.5),
        Encoder(batch=1, length=128, cuda_graphs=True), Encoder(batch=8, length=128, mask="padding", cuda_graphs=True),
    ),
    "encoder-fp32": Workload(
        "Encoder inference in float32 on 64 padded sequences of up to 512 tokens",
        (3.4, 3.3), replace(PADDED, dtype="fp32")
    ),
    "encoder-train": Workload(
        "Encoder training with dropout on 64 padded sequences of up to 512 tokens", (5.5, 1.6),
        replace(PADDED, train=True, dropout=0.1),
    ),
    "encoder-window": Workload(
        "Encoder inference on 2 sequences of 8k tokens, with a window of 128 keys each way as a mask tensor",
        (47, 1.3), Encoder(batch=2, length=8192, mask="window"),
    ),
    "seq2seq-train": Workload(
        "Encoder-decoder training with dropout on 128 padded pairs of up to 128 tokens", (4.5, 1.5),
        Seq2Seq(batch=128, length=128, layers=6, width=512, heads=8, hidden=2048, **GRAPHED_TRAINING),
    ),
    "generate": Workload(
        "Our 1.2B Llama generating 1 or 128 tokens after 1 or 32 prompts of 512", (6, 1.3),
        Generate(), batch=(1, 32), new=(1, 128),
    ),
    "mask-fresh": Workload(
        "Attention's forward pass, with a new mask tensor on each call", (5, 1.7),
        Attention(fresh=True), mask=SCOREBOARD_MASKS, length=(1024, 4096), head_dim=DIMS,
    ),
    "mask-reused": Workload(
        "Attention training, with masks that are prepared once", (9.5, 1.75),
        Attention(train=True), mask=SCOREBOARD_MASKS, length=(4096, 16384), head_dim=DIMS,
    ),
    "mask-dropout": Workload(
        "Attention training with dropout, and masks that are prepared once", (9, 3),
        Attention(train=True, dropout=0.1), mask=SCOREBOARD_MASKS, length=(2048, 8192), head_dim=DIMS,
    ),
    "bias-train": Workload(
        "Attention training with a trainable bias and padding", (7.5, 1.6),
        Attention(train=True, bias=True, mask="padding"), length=(512, 2048), head_dim=DIMS,
    ),
    "attention-fp32": Workload(
        "Full and causal attention in float32 on 2k tokens", (3, 3),
        Attention(dtype="fp32"), mask=("none", "causal"), head_dim=DIMS, train=BOTH,
    ),
    "dense-64": Workload("Full and causal attention at head dim 64", (1, 1), Attention(head_dim=64), **DENSE),
    "dense-128": Workload("Full and causal attention at head dim 128", (1, 1), Attention(head_dim=128), **DENSE),
    "decode-attention": Workload(
        "One decoding step of grouped-query attention, on partly filled caches of 4k or 64k keys", (2.8, 1.8),
        *(Decode(**cache) for cache in CACHES),
        *(PagedDecode(**cache, page_size=size) for size in (16, 256) for cache in CACHES),
    ),
    "feed-forward": Workload(
        "GELU and SwiGLU feed-forward blocks on 16k tokens", (1.2, 1.15),
        FeedForward(), FeedForward(width=2048, hidden=5632, gated=True), train=BOTH,
    ),
    "experts": Workload(
        "A mixture of 64 SwiGLU experts, 8 for each of 8k tokens", (2, 1.4),
        Experts(tokens=8192, width=2048), train=BOTH,
    ),
    "add-norm": Workload(
        "Dropout, a residual sum and LayerNorm on 32k tokens", (2.8, 1.9),
        AddNorm(tokens=32768, dropout=0.1), width=(768, 4096), train=BOTH,
    ),
    "hf-bert": Workload(
        "Hugging Face BERT inference on 64 padded sequences of up to 512 tokens", (4, 1.3), Bert(batch=64, length=512)
    ),
    "hf-bert-train": Workload(
        "Hugging Face BERT training with dropout on 64 padded sequences of up to 512 tokens", (4.4, 1.4),
        Bert(batch=64, length=512, train=True, dropout=0.1),
    ),
    "hf-t5-train": Workload(
        "Hugging Face T5-base training with dropout on 32 padded pairs of up to 512 and 128 tokens", (9, 2),
        T5(batch=32, length=512, **GRAPHED_TRAINING),
    ),
    "hf-llama-generate": Workload(
        "Hugging Face Llama 1.2B generating 32 tokens after 8 left-padded prompts of up to 512", (9, 1.5),
        FusedGenerate(batch=8, new=32),
    ),
    "hf-embed": Workload(
        "Hugging Face ModernBERT-base and Qwen3-0.6B embedding 32 and 64 padded sequences of up to 2048 and 512 tokens",
        (3.5, 1.4), ModernBert(batch=32, length=2048), Qwen3(batch=64, length=512),
    ),
    "hf-embed-latency": Workload(
        "Hugging Face MiniLM-L6 embedding 1 or 8 padded sequences of up to 128 tokens, with our CUDA graphs", (8, 1.5),
        MiniLM(batch=1, length=128, cuda_graphs=True), batch=(1, 8),
    ),
    "hf-serve": Workload(
        "Hugging Face Llama 1.2B through generate_batch: 256 new tokens after each of 256 prompts of up to 1024",
        (3, 1.3), Serve(),
    ),
    "hf-sft": Workload(
        "Fine-tuning Hugging Face Llama 1.2B on 16 padded examples of up to 2048 tokens: all weights, and LoRA",
        (3.5, 1.5), FineTune(), lora=(0, 16),
    ),
    "loss": Workload(
        "A head of 128k classes with its cross-entropy, training on 16k tokens with 0, 50 or 85% of labels ignored",
        (2.5, 2), Loss(), ignored=(0.0, 0.5, 0.85),
    ),
    "encoder-fp8": Workload(
        "The models of encoder-padded and hf-embed with our FP8 products; the default stays in bf16", (3.4, 2),
        EncoderFp8(batch=64, length=512, mask="padding"),
        ModernBertFp8(batch=32, length=2048), Qwen3Fp8(batch=64, length=512),
    ),
    "generate-int8": Workload(
        "The generation of hf-llama-generate with our int8 weights; the default stays in bf16", (12, 2),
        GenerateInt8(batch=8, new=32),
    ),
    "mask-function": Workload(
        "Attention training, with a new mask function on each call", (8, 1.5),
        MaskFunction(train=True), mask=("window", "documents", "prefix"), length=(4096, 32768),
    ),
    "linear-attention": Workload(
        "Causal linear attention with a decay, training on 4k and 64k tokens; the default is causal SDPA", (5, 1.1),
        LinearAttention(train=True), length=(4096, 65536), head_dim=DIMS,
    ),
}
# fmt: on
