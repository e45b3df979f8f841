"""Takes the place of `fusing` when `transformers` is too old: it changes nothing, and says why."""

import sys
from collections.abc import Iterator

from torch import nn

from fusedformer.huggingface import OLDEST


def fuse(root: nn.Module, drop_padding: bool, cuda_graphs: bool) -> None:
    pass


def unfuse(root: nn.Module) -> None:
    pass


def explain(root: nn.Module) -> Iterator[tuple[str, str, bool, str]]:
    """The fields of a `Note` for each outermost Hugging Face model."""
    installed, oldest = sys.modules["transformers"].__version__, ".".join(map(str, OLDEST))
    reason = f"transformers {installed} is too old: fusedformer needs {oldest} or newer"
    covered = set[nn.Module]()
    for name, module in root.named_modules():
        if isinstance(module, sys.modules["transformers.modeling_utils"].PreTrainedModel) and module not in covered:
            covered.update(module.modules())
            yield name, type(module).__name__, False, reason
