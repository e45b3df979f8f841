"""Every private name of transformers and accelerate that we use. Look here first after an upgrade."""

import inspect
from typing import Any

import torch
from transformers.generation import utils as generation
from transformers.integrations import moe
from transformers.utils import deprecation
from transformers.utils.output_capturing import _active_collector

from fusedformer.layer.patches import patched_function

# The attributes in which a config stores its implementations. Setting these leaves its sub-configs alone.
ATTENTION, EXPERTS = "_attn_implementation_internal", "_experts_implementation_internal"
OFFLOADED_FORWARD = "_old_forward"  # Where accelerate keeps a module's real forward.
ACCELERATE_MARKS = ("_hf_hook", "_original_forward")  # With one of these, its own forward only moves or casts tensors.
STOCK_LOOP = "_sample"  # The method of greedy search and sampling. `FusedCausal` overrides it.
_LOOP_METHODS = (STOCK_LOOP, "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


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


def replaced_loop_method(model: Any, stock: type) -> str:
    """The name of a method of the stock loop that the model, its class or a patch has replaced. Or ""."""
    for name in _LOOP_METHODS:
        function, files = getattr(stock, name), set()
        while function is not None:
            files.add(getattr(getattr(function, "__code__", None), "co_filename", ""))
            function = getattr(function, "__wrapped__", None)
        if name in vars(model) or files - {generation.__file__, deprecation.__file__}:
            return name
    return ""


def stock_prefill(model: Any, input_ids: Any, config: Any, inputs: dict[str, Any]) -> Any:
    return model._prefill(input_ids, config, inputs)


def pad_token_of(config: Any) -> Any:
    return config._pad_token_tensor


def is_users_cache(cache: Any) -> bool:
    return bool(getattr(cache, "_is_user_defined", False))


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


# Continuous batching. Its cache has had two forms: one allocator for each kind of layer, and before that groups.


def name_of_longest(batch: dict[str, Any]) -> str:
    """The argument that bounds a sequence's keys."""
    return "max_length_k" if "max_length_k" in batch else "max_seqlen_k"


def group_of(pool: Any, layer: int) -> tuple[int, str]:
    """The layer's place in a batch's lists of indices and tables, and its key in a batch's dicts."""
    if hasattr(pool, "layer_to_allocator"):
        return pool.layer_to_allocator[layer].index, pool.layer_to_allocator[layer].layer_type
    kind = "full_attention" if pool.sliding_windows[layer] == 1 else "sliding_attention"
    return pool.layer_index_to_group_indices[layer][0], kind


def pages_of(pool: Any, layer: int) -> tuple[Any, Any]:
    """Views of a layer's keys and values, [pages, kv heads, page size, dim]."""
    if hasattr(pool, "layer_to_allocator"):
        keys, values = pool.layer_to_allocator[layer].get_cache_for_block_table(layer)
    else:
        place = pool.layer_index_to_group_indices[layer][1]
        keys, values = (x[place].unflatten(0, (-1, pool.block_size)) for x in (pool.key_cache, pool.value_cache))
    return keys.transpose(1, 2), values.transpose(1, 2)


def write_and_gather(batch: dict[str, Any], keys: Any, values: Any, layer: int) -> tuple[Any, Any]:
    """Store a layer's new keys and values, and return all that it attends to, each [1, kv heads, tokens, dim]."""
    pool = batch["cache"]
    if hasattr(pool, "layer_to_allocator"):
        return pool.update(keys, values, layer, dict(batch))
    keys, values = pool.update(keys, values, layer, batch["read_index"], batch["write_index"])
    return keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
