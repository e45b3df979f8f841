"""Importing this file registers the name with `transformers`."""

import functools
import warnings
from typing import Any

from transformers.integrations.moe import ExpertsInterface
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface, PreTrainedModel

from fusedformer.huggingface.attention import attend
from fusedformer.huggingface.compat import attention_of, clear_attention, supports_sdpa
from fusedformer.huggingface.experts import mix_experts
from fusedformer.huggingface.families import FAMILIES, family_of
from fusedformer.huggingface.masks import plan_mask
from fusedformer.huggingface.names import EAGER_NAME, NAME, NAMES

_check_name = PreTrainedModel.get_correct_attn_implementation


def why_left_alone(model: Any) -> str:
    config, family = model.config, family_of(model.config)
    if family not in FAMILIES:
        return f"{family or type(config).__name__} is not one of the known families"
    if type(model).__module__.startswith("transformers_modules."):
        return "it brings its own modeling code"
    return 'config.output_attentions needs "eager"; pass it to the call instead' if config.output_attentions else ""


@functools.wraps(_check_name)
def _check_family(self: Any, requested_attention: str | None, is_init_check: bool = False) -> str:
    """Any model accepts a registered name, even one that would use our mask without our attention."""
    if requested_attention in NAMES and (reason := why_left_alone(self)):
        warnings.warn(f'{type(self).__name__} is left alone by attn_implementation="{NAME}": {reason}', stacklevel=2)
        if is_init_check:
            clear_attention(self.config)
        requested_attention = attention_of(self.config)
    elif requested_attention == NAME and not supports_sdpa(self):  # Its own code may add the mask to its scores.
        requested_attention = EAGER_NAME
    return _check_name(self, requested_attention, is_init_check)


for _name in NAMES:
    AttentionInterface.register(_name, attend)
    AttentionMaskInterface.register(_name, plan_mask)
ExpertsInterface.register(NAME, mix_experts)
PreTrainedModel.get_correct_attn_implementation = _check_family
