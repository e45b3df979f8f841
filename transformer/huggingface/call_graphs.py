"""Replays a small inference call of an encoder, from its ids to its head, as one CUDA graph.

The batch is padded further, to one of a few shapes. At this size, padding should cost less than a sync to drop it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.graphs.store import Graphs, can_replay_on
from fusedformer.huggingface.capturable import why_not_captured
from fusedformer.huggingface.reads import RECORDED
from fusedformer.huggingface.stock import averages_empty_rows
from fusedformer.kernels.runtime.arguments import next_power_of_2
from fusedformer.kernels.runtime.compat import tree_map_only
from fusedformer.packing import bucket

TASKS = ("base", "first", "tokens")
MAX_WORK = 2**30  # positions * width**2. Above it, dropping the padding should gain more. It is an estimate.
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def replay_call(model: Any, graphs: Graphs, inputs: dict[str, Any]) -> Any:
    """What the model returns for these named arguments, or None if the call has to run otherwise."""
    config, ids = model.config, inputs.get("input_ids")
    tensors = {name: inputs[name] for name in _PER_TOKEN if inputs.get(name) is not None}
    options = {name: x for name, x in inputs.items() if x is not None and name not in tensors}
    if type(ids) is not Tensor or ids.dim() != 2 or model.training or not _is_usual(config, ids, tensors, options):
        return None
    (batch, length), embedding = ids.shape, model.get_input_embeddings().weight
    rounded = bucket(length, batch, for_graph=True)[0]
    fits = rounded <= getattr(config, "max_position_embeddings", 0) - 2  # RoBERTa's positions start at 2.
    shape = next_power_of_2(batch), rounded if fits else length
    if shape[0] * shape[1] * config.hidden_size**2 > MAX_WORK or not ids.numel() or not can_replay_on(embedding):
        return None
    if "attention_mask" not in tensors:
        tensors["attention_mask"] = torch.ones_like(ids)
    fills, padded = {"input_ids": vars(config).get("pad_token_id") or 0}, []
    for name, x in tensors.items():
        x = F.pad(x.expand(batch, -1), (0, shape[1] - length, 0, shape[0] - batch), value=fills.get(name, 0))
        padded.append(x.to(ids.device, non_blocking=True))

    def function(*given: Tensor) -> Any:
        return model.forward(**dict(zip(tensors, given, strict=True)), **options)

    def cropped(x: Tensor) -> Tensor:
        return (x[:batch, :length] if x.dim() == 3 else x[:batch]).contiguous()

    graphs.check_weights()
    variant = *tensors, *options.items()
    result = graphs.run(model, lambda: None if why_not_captured(model, config) else function, variant, *padded)
    return result if result is None or shape == ids.shape else tree_map_only(Tensor, cropped, result)


def _is_usual(config: Any, ids: Tensor, tensors: dict[str, Any], options: dict[str, Any]) -> bool:
    """Whether the call returns nothing but tensors, which more padding would not change."""
    for name, x in tensors.items():
        if type(x) is not Tensor or x.shape not in (ids.shape, (1, ids.shape[1])):
            return False
        if x.device != ids.device and not (name == "attention_mask" and x.is_cpu):
            return False
    if "position_ids" in tensors and "attention_mask" not in tensors:  # They mark documents, but not beside a mask.
        return False
    settings = vars(config)
    if any(type(x) not in (bool, str) for x in options.values()) or config.is_encoder_decoder:
        return False
    if any(options.get(name) or getattr(config, name, False) for name in RECORDED):
        return False
    returns_a_cache = settings.get("is_decoder") is not False and options.get("use_cache", settings.get("use_cache"))
    return not returns_a_cache and not averages_empty_rows(config)
