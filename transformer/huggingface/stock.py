"""The attention and the masks that a fused model would have used, for the calls that need them.

"eager" and "sdpa" agree except in two corners, where a fused model follows the one that it replaced:

- A query that sees no key gets the mean of all values from "eager", which hides keys by a finite number, and zeros
  from "sdpa". T5 folds the mask into its bias, and so gets the mean from both.
- "sdpa" is given no mask where nothing is padded, and the module's `is_causal` then decides. "eager" never reads it.
"""

import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations import sdpa_attention
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from fusedformer.huggingface.compat import attention_of
from fusedformer.huggingface.families import home_of
from fusedformer.huggingface.names import EAGER_NAME
from fusedformer.layer.patches import patched_function, patched_method

BEFORE = "_implementations_before_fuse"  # An attribute of a module, which holds its config's before `fuse`.
_HOLDS_THE_MASK = re.compile(r".*(Attention|Layer|Block|Encoder|Decoder|Stack|Transformer|(?<!Trained)(?<!Head)Model)")
MAKE_MASKS = (
    "create_causal_mask",
    "create_bidirectional_mask",
    "create_sliding_window_causal_mask",
    "create_bidirectional_sliding_window_mask",
)


def stock_name(config: Any) -> str:
    """The attention that ours stands in for. A model with a soft cap or sinks needs "eager", as "sdpa" has neither."""
    if attention_of(config) == EAGER_NAME or config.__dict__.get("attn_logit_softcapping"):
        return "eager"
    return "eager" if _eager_mentions(home_of(config), "sinks") else "sdpa"


def folds_mask_into_bias(config: Any) -> bool:
    return _eager_mentions(home_of(config), "position_bias")


def averages_empty_rows(config: Any) -> bool:
    """Whether a query that sees no key gets the mean of the values. A sink takes all the weight of such a row."""
    is_eager = attention_of(config) == EAGER_NAME
    return folds_mask_into_bias(config) or (is_eager and not _eager_mentions(home_of(config), "sinks"))


@torch.compiler.assume_constant_result
def _eager_mentions(home: str, name: str) -> bool:
    return name in _names_in_eager(home)


@functools.cache
def _names_in_eager(home: str) -> frozenset[str]:
    """Read from the file, as the function may have been patched."""
    text = inspect.getsource(_modeling(home)).partition("\ndef eager_attention_forward(")[2]
    return frozenset(re.findall(r"\w+", text.partition("\n\n\n")[0]))


def stock_mask(config: Any, **request: Any) -> Tensor | None:
    return ALL_MASK_ATTENTION_FUNCTIONS[stock_name(config)](config=config, **request)


def stock_attention(config: Any) -> Callable[..., Any]:
    if stock_name(config) == "sdpa":
        return _registered_sdpa()
    return sys.modules[home_of(config)].eager_attention_forward


def _registered_sdpa() -> Callable[..., Any]:
    """Importing `modeling_utils` registers our attention, which needs this file, so this file must not import it."""
    return sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS["sdpa"]


def why_attention_is_stock(config: Any) -> str:
    """Why the function that our attention stands in for has to be called, or ""."""
    return _why_attention_is_stock(home_of(config), stock_name(config))


def why_mask_is_stock(config: Any) -> str:
    """Why code that we do not know may read the mask, which then has to be the usual tensor. Or ""."""
    return why_attention_is_stock(config) or _why_mask_is_stock(home_of(config))


@torch.compiler.assume_constant_result
def _why_attention_is_stock(home: str, name: str) -> str:
    if name == "eager":
        patched = patched_function(_modeling(home), "eager_attention_forward", "repeat_kv")
        patched = patched or patched_function(F, "softmax", "dropout")
    elif _registered_sdpa() is not sdpa_attention.sdpa_attention_forward:
        patched = 'the attention function "sdpa"'
    else:
        patched = patched_function(sdpa_attention, "sdpa_attention_forward", "repeat_kv")
        patched = patched or patched_function(F, "scaled_dot_product_attention")
    return patched and f"{patched} is patched"


@torch.compiler.assume_constant_result
def _why_mask_is_stock(home: str) -> str:
    patched = patched_function(_modeling(home), *MAKE_MASKS)
    for kind in _classes_that_hold_the_mask(home):
        patched = patched or patched_method(kind)
    return patched and f"{patched} is patched and may read the mask"


@functools.cache
def _modeling(home: str) -> ModuleType:
    return importlib.import_module(home)


@functools.cache
def _classes_that_hold_the_mask(home: str) -> list[type]:
    classes = [kind for kind in vars(_modeling(home)).values() if isinstance(kind, type) and kind.__module__ == home]
    return [kind for kind in classes if _HOLDS_THE_MASK.fullmatch(kind.__name__)]
