"""The private names that only the benchmarks use. The package's own are in `kernels/runtime/compat.py`."""

from contextlib import AbstractContextManager

import torch

# The kernels behind SDPA. Only through these do they take packed tokens or a window.
flash_attention, efficient_attention = (
    torch.ops.aten._flash_attention_forward,
    torch.ops.aten._efficient_attention_forward,
)
cudnn_attention = torch.ops.aten._cudnn_attention_forward


def spin_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def mark_dynamic(x: torch.Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(x, dim)


def compile_on_every_device(config: object) -> None:
    """Without this, transformers' `generate` ignores its `CompileConfig` on a CPU."""
    vars(config)["_compile_all_devices"] = True


def compile_checkpoints() -> None:
    """Otherwise a checkpointed layer that sets one of transformers' globals runs uncompiled, even with `fullgraph`."""
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True


def as_torchao_advises() -> AbstractContextManager[object]:
    """Inductor's settings that `quantize_` would otherwise leave on for every later peer of this process."""
    from torch._inductor import config

    return config.patch(coordinate_descent_tuning=True, coordinate_descent_check_all_directions=True)


def allow_recompiles(count: int = 1024) -> None:
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = count
