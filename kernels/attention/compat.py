"""What tracing a mask function needs of torch.compile, for which PyTorch has only private names."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer

# Inside a checkpoint, the compiler takes entering a mode for a lasting side effect, even if the mode is left again.
call_allowing_modes = _disable_side_effect_safety_checks_for_current_subtracer

_answers: list[Any] = []  # `comptime` returns nothing, so its answers wait here. One thread compiles at a time.


def origin_in_graph(x: Tensor, sources: list[Tensor]) -> tuple[str, int]:
    """How `x` was made, and from which source: "same", "abs" (Python's), "other", or "none" if it depends on none."""
    comptime(_find_origin)
    return _next_answer(), _next_answer()


def _find_origin(context: Any) -> None:
    node = context.get_local("x").as_proxy().node
    sources = [source.node for source in context.get_local("sources").as_proxy()]
    if node in sources:
        _answers[:] = "same", sources.index(node)
    elif node.target is operator.abs and node.args[0] in sources:
        _answers[:] = "abs", sources.index(node.args[0])
    else:
        for source in sources:  # The list grows by all that depends on it.
            sources += [user for user in source.users if user not in sources]
        _answers[:] = "other" if node in sources else "none", -1


@torch.compiler.assume_constant_result
def _next_answer() -> Any:
    return _answers.pop(0)
