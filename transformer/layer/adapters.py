"""Reads PEFT's LoRA layers. Their classes are known by name, so that the library need not be imported."""

from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.kernels.gemm.operands import Adapted, Adapter
from fusedformer.kernels.runtime.arguments import autocast_dtype
from fusedformer.kernels.runtime.compat import children_of, parameters_of

from .plain import DROPOUTS, dropout_rate, is_quantized, why_not_plain


def is_lora(module: Any, wraps: str = "Linear") -> bool:
    """Whether this is PEFT's LoRA layer round a Linear, or round a "MultiheadAttention"."""
    kind = type(module)
    if kind.__module__ == "peft.tuners.lora.torchao":  # It differs from the usual one only in how it merges.
        return kind.__name__ == f"TorchaoLora{wraps}"
    return kind.__module__ == "peft.tuners.lora.layer" and kind.__name__ == wraps


def base_of(module: Any) -> Any:
    return children_of(module)["base_layer"]


def active_names(module: Any) -> list[str]:
    """The adapters whose terms a call adds now."""
    if module.disable_adapters or module.merged:
        return []
    known = children_of(children_of(module)["lora_A"])
    return [name for name in module.active_adapters if name in known]


def _parts(module: Any, name: str) -> list[Any]:
    children = children_of(module)
    return [children_of(children[part]).get(name) for part in ("lora_A", "lora_B", "lora_dropout")]


def why_adapter_is_called(module: Any, unpatched: dict[type, Any] | None = None) -> str:
    """Why `adapted` cannot stand in for what a LoRA layer adds, or "". Its base layer is not looked at.

    PEFT passes `adapter_names` through a hook, so a batch of mixed adapters has a reason here.
    """
    if reason := why_not_plain(module, (type(module),), unpatched):
        return reason
    if module.disable_adapters and module.merged:
        return "has to unmerge its adapters"
    names = active_names(module)
    for name in names:
        if name in module.lora_variant:
            return f"has an adapter of the kind {type(module.lora_variant[name]).__name__}"
        down, up, dropout = _parts(module, name)
        for part, kinds in (down, (nn.Linear,)), (up, (nn.Linear,)), (dropout, DROPOUTS):
            if reason := why_not_plain(part, kinds, unpatched):
                return f"has an adapter with a part that {reason}"
        if is_quantized(down) or is_quantized(up) or parameters_of(down)["bias"] is not None:
            return "has an adapter whose own layers were changed"
        if not isinstance(module.scaling[name], (int, float)):
            return "has an adapter whose scaling is not a number"
        if len(names) > 1 and dropout_rate(dropout):
            return "has several active adapters, each with a dropout of its own"
    return ""


def why_weight_takes_no_adapter(module: Any, weight: Any) -> str:
    """For a LoRA layer that can be read, and its base layer's weight."""
    if not (names := active_names(module)) or not isinstance(weight, Tensor):  # A quantised one has no backward.
        return ""
    if weight.dtype == torch.float16 and torch.is_grad_enabled() and autocast_dtype(weight) is None:
        if any(parameters_of(_parts(module, name)[0])["weight"].dtype != weight.dtype for name in names):
            return "has an adapter whose gradients may need more range than float16 has"
    return ""


def adapted(module: Any, weight: Any, bias: Tensor | None, drops: bool = True) -> tuple[Any, Tensor | None]:
    """The base layer's weight and bias, with the active adapters. Several become one, whose rank is their sum."""
    adapters = []
    for name in active_names(module):
        down, up, dropout = _parts(module, name)
        scaling, of_up = float(module.scaling[name]), parameters_of(up)
        rate = dropout_rate(dropout) if drops else 0.0
        adapters.append(Adapter(parameters_of(down)["weight"], of_up["weight"], scaling, rate))
        if of_up["bias"] is not None:
            shift = of_up["bias"] * scaling
            bias = (shift if bias is None else bias + shift).to(weight.dtype)
    if len(adapters) > 1:
        downs, ups = [each.down for each in adapters], [each.up * each.scaling for each in adapters]
        adapters = [Adapter(torch.cat(downs), torch.cat(ups, 1), 1.0)]
    return Adapted(weight, adapters[0]) if adapters else weight, bias
