"""Whether a CUDA graph of a Hugging Face module computes what calling it would. A replay runs no Python."""

from typing import Any

from torch import nn

from fusedformer.huggingface.compat import attention_of
from fusedformer.huggingface.names import NAMES
from fusedformer.huggingface.stock import why_mask_is_stock
from fusedformer.kernels.runtime.compat import SHARDED_MARK
from fusedformer.layer.patches import why_patched
from fusedformer.layer.plain import has_global_hooks, hooks_of
from fusedformer.traced.children import is_recorder
from fusedformer.traced.classes import stock_class

_KNOWN_CODE = (
    *("transformers.models.", "transformers.activations", "transformers.pytorch_utils", "transformers.modeling_layers"),
    *("torch.nn.modules.", "peft.tuners.lora.layer", "peft.tuners._buffer_dict", "peft.utils."),
    *("peft.tuners.lora.torchao", "fusedformer.layer.quantized"),
)
# Other kinds of rotary positions change their frequencies with the longest position of the call.
_FIXED_ROPE = {"default", "linear", "yarn", "llama3", "proportional"}


def why_masks_are_stock(config: Any) -> str:
    """Why the model's attention has to be given the usual mask tensors, or ""."""
    if attention_of(config) not in NAMES:
        return f'its attention is set to "{attention_of(config)}"'
    return why_mask_is_stock(config)


def changing_ropes(module: nn.Module | None) -> dict[str | None, str]:
    """The kinds of rotary positions whose frequencies follow the length, by their type of layer if they have one."""
    kinds = getattr(module, "__dict__", {}).get("rope_type", {})
    kinds = kinds if isinstance(kinds, dict) else {None: kinds}
    return {layer_type: kind for layer_type, kind in kinds.items() if kind not in _FIXED_ROPE}


def why_not_captured(root: nn.Module, config: Any, runs_root: bool = True, tabled: nn.Module | None = None) -> str:
    """Why the modules below `root`, and with `runs_root` its own forward, cannot be in a graph. Or "".

    `tabled` is a rotary module that runs before the graph, which looks its results up.
    """
    if reason := why_masks_are_stock(config):
        return reason
    if has_global_hooks():
        return "global module hooks are set"
    unpatched: dict[type, Any] = {}
    for module in root.modules():
        if (module is not root or runs_root) and (reason := _why_called(module, unpatched)):
            return f"a {type(module).__name__} {reason}"
        if module is not tabled and (kinds := changing_ropes(module)):
            return f'a {type(module).__name__} is of the kind "{kinds.popitem()[1]}"'
    return "its weights are on several devices" if len({x.device for x in root.parameters()}) > 1 else ""


def _why_called(module: Any, unpatched: dict[type, Any]) -> str:
    own = vars(module)
    if SHARDED_MARK in own:
        return "is sharded"
    if not stock_class(module).__module__.startswith(_KNOWN_CODE):
        return "is not a library's own"
    if not all(map(is_recorder, hooks_of(module))):
        return "has hooks"
    if module.training and own.get("gradient_checkpointing"):
        return "is checkpointed"
    return why_patched(module, unpatched)
