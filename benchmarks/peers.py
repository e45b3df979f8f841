"""What a run was compared with, and what it was not. A speedup is worth only as much as its peer."""

from collections import defaultdict
from fnmatch import fnmatch

from fusedformer.benchmarks.results_file import Results
from fusedformer.benchmarks.workloads.scoreboard import WORKLOADS

MEANINGS = {
    "default": "Unchanged PyTorch or transformers",
    "plain": "Eager attention: matmul, softmax, matmul",
    "bettertransformer": "The inference fast path of nn.TransformerEncoder",
    "cudnn": "SDPA's cuDNN backend",
    "flash": "SDPA's FlashAttention-2 backend",
    "efficient": "SDPA's memory-efficient backend",
    "varlen": "PyTorch's FlashAttention-2 on packed tokens",
    "flash-attn": "The flash-attn package",
    "liger": "Liger's kernels",
    "liger-graphs": "Liger's kernels",
    "flex": "Compiled FlexAttention, with its default tiles",
    "flex-graphs": "Compiled FlexAttention with its default tiles, as a CUDA graph",
    "flex-tuned": "FlexAttention with tuned tiles",
    "flex-tuned-graphs": "FlexAttention with tuned tiles",
    "cudnn-varlen": "cuDNN's variable-length attention",
    "cudnn-compile": "cuDNN's variable-length attention",
    "cudnn-compile-graphs": "cuDNN's variable-length attention",
    "compile": "torch.compile on each layer, with the padding computed",
    "compile-graphs": "torch.compile and a CUDA graph, with the padding computed. Generation has a static cache",
    "varlen-compile": "A compiled model on packed tokens, with PyTorch's variable-length attention",
    "jagged-compile": "A compiled model on packed tokens, with SDPA on jagged tensors",
    "packed-compile": "A compiled model on packed tokens, with PyTorch's variable-length attention",
    "packed-flash": "transformers on packed tokens, with the flash-attn package",
    "packed-flex": "transformers on packed tokens, with compiled FlexAttention",
    "packed-liger": "Liger's kernels on a padding-free batch",
    "liger-large": "Liger's kernels",
    "labelled-liger": "Liger's kernels",
    "labelled-compile": "A compiled head and loss on the labelled rows alone",
    "torchao-compile": "torchao's quantisation, compiled",
    "torchao-compile-graphs": "torchao's quantisation, compiled, as a CUDA graph",
    "pytorch": "PyTorch's own linear_cross_entropy",
    "pytorch-large": "PyTorch's own linear_cross_entropy",
    "folded": "SDPA with a KV head's query heads as the rows of one query",
    "chunked": "Linear attention as a loop over chunks, in eager PyTorch",
    "fla": "flash-linear-attention's chunk_simple_gla",
    "fla-fused": "flash-linear-attention's fused_chunk_simple_gla",
    "static-compile": "A static cache with torch.compile",
    "paged-flash": "Continuous batching with the flash-attn package",
} | dict.fromkeys(
    ["varlen-compile-graphs", "folded-compile-graphs", "packed-compile-graphs"],
    "A model that is packed, compiled and a CUDA graph at once",
)
_PADDED = ("encoder-padded", "encoder-latency", "encoder-train", "seq2seq-train")
_HALF_ATTENTION = (
    *_PADDED,
    "encoder-full",
    "encoder-window",
    "encoder-fp8",
    "generate*",
    "mask-*",
    "dense-*",
    "decode-*",
    "hf-*",
)
# Strong peers that the benchmark has no provider for, and the workloads that they could run.
NO_PROVIDER = {
    "FlashAttention-3 and FlashAttention-4": _HALF_ATTENTION,
}


def _left_out(results: Results) -> dict[str, list[str]]:
    """By kind of peer, the workloads that it could have run and did not: skipped, absent, broken or out of time."""
    tried = {
        (entry["workload"], entry["provider"])
        for entry in results.entries
        if entry.get("reason") != "not installed" and entry.get("status") not in ("error", "out of time")
    }
    workloads: dict[str, list[str]] = defaultdict(list)
    for name in filter(results.standings().__contains__, WORKLOADS):
        for provider in dict.fromkeys(provider for work in WORKLOADS[name].cases for provider in work.peers()):
            meaning = MEANINGS.get(provider, provider)
            if (name, provider) not in tried and name not in workloads[meaning]:
                workloads[meaning].append(name)
    return workloads


def absent(results: Results) -> list[tuple[str, list[str]]]:
    """Each peer that has no time in `results`, with the names or globs of the measured workloads that lack it."""
    measured = results.standings()
    missing = [
        (peer, [glob for glob in globs if any(fnmatch(name, glob) for name in measured)])
        for peer, globs in NO_PROVIDER.items()
    ]
    return [(peer, names) for peer, names in [*missing, *sorted(_left_out(results).items())] if names]
