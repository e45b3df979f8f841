"""The private PyTorch names that only the benchmarks use. The package's own are in `kernels/runtime/compat.py`."""

import torch

# The kernels behind SDPA. Only through these do they take packed tokens or a window.
flash_attention, efficient_attention = (
    torch.ops.aten._flash_attention_forward,
    torch.ops.aten._efficient_attention_forward,
)


def spin_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def allow_recompiles(count: int) -> None:
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = count
