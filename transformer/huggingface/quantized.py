"""What `quantize` needs of transformers: which experts run on our kernels, and saving and resizing afterwards."""

import copy
import json
import weakref
from typing import Any

from torch import nn
from torchao import quantization as ao
from transformers import PreTrainedModel, TorchAoConfig
from transformers.quantizers.quantizer_torchao import TorchAoHfQuantizer

from fusedformer.huggingface.compat import EXPERTS, forget_deserialization
from fusedformer.huggingface.experts import why_experts_are_stock
from fusedformer.huggingface.names import NAME
from fusedformer.layer.plain import is_quantized
from fusedformer.layer.quantized import holds_quantized


def are_our_experts(module: Any) -> bool:
    is_experts = "is_concatenated" in vars(module)
    return is_experts and getattr(module.config, EXPERTS) == NAME and not why_experts_are_stock(module)


class Saver(TorchAoHfQuantizer):
    """Writes the files of a model that transformers quantised with torchao, so `from_pretrained` opens them."""

    def get_state_dict_and_metadata(self, model: Any) -> Any:
        """torchao cannot read a list that names a tensor of the root, such as BART's bias, which needs no entry."""
        state, metadata = super().get_state_dict_and_metadata(model)
        names = [name for name in json.loads(metadata["tensor_names"]) if "." in name]
        return state, metadata | {"tensor_names": json.dumps(names)}


class Resizer:
    """Stands in for a model's `resize_token_embeddings`, which cannot read a head in eight bits and would stop halfway.

    The head is an ordinary one of the same values during the call, and so is the one that replaces it.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)  # A cycle would keep the weights alive after `del model`.

    def __reduce__(self) -> Any:
        return Resizer, (self._model(),)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        model: Any = self._model()
        if not is_quantized(head := model.get_output_embeddings()):
            return type(model).resize_token_embeddings(model, *args, **keywords)
        stored = head.weight
        head.weight = nn.Parameter(stored.dequantize(), requires_grad=False)
        try:
            return type(model).resize_token_embeddings(model, *args, **keywords)
        finally:
            head.weight = stored


def make_savable(root: nn.Module, scheme: str = "") -> None:
    """Let each outermost model be saved, cast and resized, if it was loaded quantised or was just given this scheme."""
    if not isinstance(root, PreTrainedModel):
        for child in root.children():
            make_savable(child, scheme)
        return
    if not holds_quantized(root):
        return
    if (head := root.get_output_embeddings()) is not None and is_quantized(head):
        vars(root).update(resize_token_embeddings=Resizer(root))
    quantizer: Any = getattr(root, "hf_quantizer", None)
    if quantizer.__class__ is TorchAoHfQuantizer:
        forget_deserialization(root)
        vars(root).pop("is_quantized", None)  # With it, transformers refuses `.half()` and `.float()`.
        config = quantizer.quantization_config
    elif quantizer is None and scheme:
        if scheme == "fp8":
            settings = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow())
        else:
            settings = ao.Int8WeightOnlyConfig(granularity=ao.PerRow(), version=2)
        _own_config(root).quantization_config = config = TorchAoConfig(settings)
    else:
        return
    for model in root, root.base_model:  # The model without its head can be saved too.
        if getattr(model, "config", None) is root.config:
            vars(model).update(hf_quantizer=Saver(config))


def _own_config(model: Any) -> Any:
    """Models that were built from one config share it, and the others must not be saved as quantised."""
    shared, own = model.config, copy.copy(model.config)
    for module in model.modules():
        vars(module).update({name: own for name, value in vars(module).items() if value is shared})
    return own
