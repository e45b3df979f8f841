"""Calls that cover every feature of the loss's kernels."""

import torch

import fusedformer as ff

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def loss(tokens, width, vocabulary, dtype, bias=False, class_weights=False, **options):
    def empty(*shape, dtype=dtype, grad=True):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)

    options |= {"linear_bias": empty(vocabulary)} if bias else {}
    options |= {"weight": empty(vocabulary, grad=False)} if class_weights else {}
    labels = empty(tokens, dtype=torch.int64, grad=False)
    ff.linear_cross_entropy(empty(tokens, width), empty(vocabulary, width), labels, **options).backward()


CASES = {
    "gpt-2": lambda: loss(2048, 768, 50257, BF16),
    "llama": lambda: loss(4096, 2048, 128256, BF16),
    "every option, an odd vocabulary, float16": lambda: loss(
        1000, 768, 30522, FP16, bias=True, class_weights=True, label_smoothing=0.1, softcap=30.0
    ),
    "float32": lambda: loss(1000, 768, 50257, FP32, bias=True),
    "unaligned, size 1": lambda: loss(200, 1, 1, BF16),
}
PORTABLE = ["llama", "gpt-2"]
