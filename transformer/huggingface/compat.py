"""Every private name of transformers and accelerate that we use. Look here first after an upgrade."""

import inspect
from typing import Any

import torch
from transformers.integrations import moe
from transformers.utils.output_capturing import _active_collector

from fusedformer.layer.patches import patched_function

# The attributes in which a config stores its implementations. Setting these leaves its sub-configs alone.
ATTENTION, EXPERTS = "_attn_implementation_internal", "_experts_implementation_internal"
OFFLOADED_FORWARD = "_old_forward"  # Where accelerate keeps a module's real forward.
ACCELERATE_MARKS = ("_hf_hook", "_original_forward")  # With one of these, its own forward only moves or casts tensors.


def attention_of(config: Any) -> Any:
    return config._attn_implementation


def supports_sdpa(model: Any) -> bool:
    return bool(model._supports_sdpa)


def clear_attention(config: Any) -> None:
    """This reaches its sub-configs too."""
    config._attn_implementation = None


def recorded_outputs() -> dict[str, Any]:
    """What the running model's hooks collect. Some models tell their layers in no other way."""
    return (_active_collector.global_var if torch.compiler.is_compiling() else _active_collector.get()) or {}


def has_own_gate(experts: Any) -> bool:
    gate = vars(experts).get("_apply_gate", type(experts)._apply_gate)
    return gate is not moe._default_apply_gate or bool(patched_function(moe, "_default_apply_gate"))


def is_expert_parallel(experts: Any) -> bool:
    return bool(vars(experts).get("_is_expert_parallel"))


def parts_of_mask(function: Any) -> dict[str, Any]:
    """The functions whose intersection a mask function is, by the name of their maker, with what each has captured."""
    if getattr(function, "__module__", "") != "transformers.masking_utils":
        return {"unknown": None}
    name, captured = function.__qualname__.partition(".")[0], inspect.getclosurevars(function).nonlocals
    if name == "remap_positions_for_packed_sequence":  # Within a document, that leaves every distance as it was.
        return parts_of_mask(captured["mask_function"])
    if name == "and_masks":
        return {key: part for each in captured["mask_functions"] for key, part in parts_of_mask(each).items()}
    return {name: next(iter(captured.values()), None)}
