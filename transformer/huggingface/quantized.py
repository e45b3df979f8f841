"""What `quantize` needs of transformers: which experts run on our kernels, and `save_pretrained` afterwards."""

import json
from typing import Any

from torch import nn
from torchao import quantization as ao
from transformers import PreTrainedModel, TorchAoConfig
from transformers.quantizers.quantizer_torchao import TorchAoHfQuantizer

from fusedformer.huggingface.compat import EXPERTS, forget_deserialization
from fusedformer.huggingface.experts import why_experts_are_stock
from fusedformer.huggingface.names import NAME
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


def make_savable(root: nn.Module, scheme: str = "") -> None:
    """Let each outermost model be saved and cast, if it was loaded quantised or has just been given this scheme."""
    if not isinstance(root, PreTrainedModel):
        for child in root.children():
            make_savable(child, scheme)
        return
    quantizer: Any = getattr(root, "hf_quantizer", None)
    if quantizer.__class__ is TorchAoHfQuantizer and holds_quantized(root):
        forget_deserialization(root)
        vars(root).update(hf_quantizer=Saver(quantizer.quantization_config))
        vars(root).pop("is_quantized", None)  # With it, transformers refuses `.half()` and `.float()`.
    elif quantizer is None and scheme and holds_quantized(root):
        if scheme == "fp8":
            settings = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow())
        else:
            settings = ao.Int8WeightOnlyConfig(granularity=ao.PerRow(), version=2)
        root.config.quantization_config = config = TorchAoConfig(settings)
        vars(root).update(hf_quantizer=Saver(config))
