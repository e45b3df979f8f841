"""Every private name of transformers and accelerate that we use. Look here first after an upgrade."""

import inspect
from typing import Any, NamedTuple

import numpy as np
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
_PHI3 = "transformers.models.phi3.modeling_phi3"


def attention_of(config: Any) -> Any:
    return config._attn_implementation


def supports_sdpa(model: Any) -> bool:
    return bool(model._supports_sdpa)


def clear_attention(config: Any) -> None:
    """Unset the attention implementation of this config and of its sub-configs."""
    config._attn_implementation = None


def forget_deserialization(model: Any) -> None:
    """`save_pretrained` reverses each step that loaded the weights, but cannot reverse torchao's."""
    if conversions := vars(model).get("_weight_conversions"):
        steps = [[type(step).__name__ for step in getattr(each, "operations", ())] for each in conversions]
        model._weight_conversions = [
            x for x, kinds in zip(conversions, steps, strict=True) if kinds != ["TorchAoDeserialize"]
        ]


def recorded_outputs() -> dict[str, Any]:
    """What the running model's hooks collect. Some models tell their layers in no other way."""
    return (_active_collector.global_var if torch.compiler.is_compiling() else _active_collector.get()) or {}


def replaced_loop_method(model: Any, stock: type) -> str:
    """The name of a method of the stock loop that the model, its class or a patch has replaced. Or ""."""
    for name in _LOOP_METHODS:
        files, known = set(), {generation.__file__, deprecation.__file__}
        if name == "prepare_inputs_for_generation" and stock.__module__ == _PHI3:  # See `length_that_drops_cache`.
            known.add(inspect.getfile(stock))
        for function in (vars(base).get(name) for base in stock.__mro__):
            while function is not None:
                files.add(getattr(getattr(function, "__code__", None), "co_filename", ""))
                function = getattr(function, "__wrapped__", None)
        if name in vars(model) or files - known:
            return name
    return ""


def length_that_drops_cache(model: Any) -> int | None:
    """Phi-3's own `prepare_inputs_for_generation` only starts a new cache, when the text first exceeds this length."""
    return vars(model.config).get("original_max_position_embeddings") if model.stock.__module__ == _PHI3 else None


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


class Group(NamedTuple):
    """The layers that share a block table."""

    number: int  # its place in a batch's lists of indices and tables
    kind: str  # its key in a batch's dicts
    page_size: int
    ring: int | None  # the keys that a sliding window keeps


def group_of(pool: Any, layer: int) -> Group:
    if hasattr(pool, "layer_to_allocator"):
        owner = pool.layer_to_allocator[layer]
        return Group(owner.index, owner.layer_type, owner.tokens_per_page, vars(owner).get("sliding_window"))
    ring = None if pool.sliding_windows[layer] == 1 else pool.sliding_windows[layer]
    kind = "sliding_attention" if ring else "full_attention"
    return Group(pool.layer_index_to_group_indices[layer][0], kind, pool.block_size, ring)


def placeholder_of(pool: Any, group: Group) -> int:
    """What stands for a new token among a ring's read indices."""
    return (pool.cache_allocators[group.kind] if hasattr(pool, "cache_allocators") else pool).sentinel_index


def pages_of(pool: Any, layer: int) -> tuple[Any, Any]:
    """Views of a layer's keys and values, [pages, kv heads, page size, dim]."""
    if hasattr(pool, "layer_to_allocator"):
        keys, values = pool.layer_to_allocator[layer]._kv_page_views[layer]
    else:
        place = pool.layer_index_to_group_indices[layer][1]
        keys, values = (x[place].unflatten(0, (-1, pool.block_size)) for x in (pool.key_cache, pool.value_cache))
    return keys.transpose(1, 2), values.transpose(1, 2)


def allow_block_tables(pool: Any, pages: int) -> None:
    """Have steps described by tables of so many pages, which transformers does only for flash-attn and no window."""
    pool.max_blocks_per_request, page_size = pages, group_of(pool, 0).page_size
    if hasattr(pool, "cache_allocators"):
        pool.max_block_table_length = pages * page_size
        owners = [(x, x.block_physical_stride // page_size) for x in pool.cache_allocators.values()]
    else:
        owners = [(x, 1) for x in pool.group_cache_managers]

    def fill_block_table(request: str, past: int, queries: int, rows: Any) -> None:
        """`rows` is [groups, pages], an array or a tensor."""
        table = np.full(rows.shape, -1, np.int32)
        for row, (owner, stride) in zip(table, owners, strict=True):
            blocks = owner.block_table[request][:pages]
            row[: len(blocks)] = [block * stride for block in blocks]
        rows[:] = table if isinstance(rows, np.ndarray) else torch.from_numpy(table)

    if any(hasattr(owner, "sliding_window") for owner, _ in owners):
        pool.fill_block_table = fill_block_table


def write_and_gather(batch: dict[str, Any], keys: Any, values: Any, layer: int) -> tuple[Any, Any]:
    """Store a layer's new keys and values, and return all that it attends to, each [1, kv heads, tokens, dim]."""
    pool = batch["cache"]
    if hasattr(pool, "layer_to_allocator"):
        return pool.update(keys, values, layer, dict(batch))
    keys, values = pool.update(keys, values, layer, batch["read_index"], batch["write_index"])
    return keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
