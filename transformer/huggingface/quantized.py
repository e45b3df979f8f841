"""What `quantize` needs of transformers: which experts run on our kernels, and `save_pretrained` afterwards."""

from typing import Any

from torch import nn
from torchao import quantization as ao
from transformers import PreTrainedModel, TorchAoConfig
from transformers.quantizers.quantizer_torchao import TorchAoHfQuantizer

from fusedformer.huggingface.compat import EXPERTS
from fusedformer.huggingface.experts import why_experts_are_stock
from fusedformer.huggingface.names import NAME
from fusedformer.kernels.gemm.formats import scheme_of

_TURNED = (
    "it would expect Conv1D's transposed weights. Use torch.save, or call save_pretrained before ff.quantize and "
    "quantise the model again after loading it"
)


def are_our_experts(module: Any) -> bool:
    is_experts = "is_concatenated" in vars(module)
    return is_experts and getattr(module.config, EXPERTS) == NAME and not why_experts_are_stock(module)


class Saver(TorchAoHfQuantizer):
    """Writes the files of a model that transformers quantised with torchao, so `from_pretrained` alone opens them."""

    obstacle = ""

    @property
    def is_trainable(self) -> bool:
        return False

    def get_state_dict_and_metadata(self, model: Any) -> Any:
        if self.obstacle:
            raise NotImplementedError(f"from_pretrained could not open this quantised model: {self.obstacle}")
        return super().get_state_dict_and_metadata(model)


def make_savable(root: nn.Module, scheme: str, turned: bool) -> None:
    """Tell each outermost model that it is quantised. With `turned`, a Conv1D has become a Linear."""
    if not isinstance(root, PreTrainedModel):
        for child in root.children():
            make_savable(child, scheme, turned)
    elif getattr(root, "hf_quantizer", None) is None and any(map(scheme_of, root.parameters())):
        if scheme == "fp8":
            settings = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow())
        else:
            settings = ao.Int8WeightOnlyConfig(granularity=ao.PerRow(), version=2)
        saver = Saver(config := TorchAoConfig(settings))
        saver.obstacle = _TURNED if turned else ""
        root.config.quantization_config = config
        vars(root).update(hf_quantizer=saver, is_quantized=True)
