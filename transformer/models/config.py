"""The sizes and choices that define a model."""

import operator
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

from fusedformer.kernels.feedforward.pytorch import ACTIVATIONS
from fusedformer.kernels.runtime.arguments import check_probability

AttentionKind = Literal["softmax", "linear"]

_OPTIONAL_COUNTS = ("num_kv_heads", "head_dim", "window", "num_experts", "num_encoder_layers")
_SIZES = ("vocab_size", "d_model", "num_heads", "num_layers", "d_ff")
_COUNTS = (*_SIZES, "experts_per_token", "max_length", *_OPTIONAL_COUNTS)
_REALS = ("norm_eps", "rope_base", "dropout", "embedding_dropout", "attention_dropout")
_FLAGS = ("norm_first", "gated", "bias", "tie_embeddings")
_OPTIONAL = (*_OPTIONAL_COUNTS, "embedding_dropout", "norm_eps")  # Without an eps, RMS norms take PyTorch's.
_CHOICES = {
    "norm": ("layer", "rms"),
    "activation": tuple(ACTIVATIONS),
    "positions": ("sinusoidal", "learned", "rotary", "alibi"),
}


@dataclass(frozen=True)
class Config:
    vocab_size: int
    d_model: int
    num_heads: int
    num_layers: int
    d_ff: int  # with experts, each expert's width
    _: KW_ONLY
    num_encoder_layers: int | None = None  # of a `Seq2SeqLM`, where they differ from its decoder's
    num_kv_heads: int | None = None
    head_dim: int | None = None
    attention: AttentionKind | tuple[AttentionKind, ...] = "softmax"  # Several kinds repeat through the layers.
    window: int | None = None  # a token sees those fewer than this many positions away
    norm: Literal["layer", "rms"] = "layer"
    norm_first: bool = True
    norm_eps: float = 1e-5
    activation: Literal["relu", "gelu", "gelu_tanh", "silu"] = "gelu"
    gated: bool = False
    num_experts: int | None = None
    experts_per_token: int = 2
    bias: bool = True  # of the projections and LayerNorms. Experts and the head have none
    positions: Literal["sinusoidal", "learned", "rotary", "alibi"] = "sinusoidal"
    rope_base: float = 10_000.0
    rope_frequencies: tuple[float, ...] | None = None  # radians a position for each pair, in place of `rope_base`'s
    max_length: int = 4096  # of learned positions, and of a prompt with its continuation
    tie_embeddings: bool = True
    dropout: float = 0.0  # on each sublayer's output
    embedding_dropout: float | None = None  # by default the same
    attention_dropout: float = 0.0
    stop_tokens: tuple[int, ...] = ()  # `generate`'s default

    def __post_init__(self) -> None:
        # NumPy's and PyTorch's numbers become Python's, which do not overflow and which the kernels take.
        for names, convert in (_COUNTS, as_count), (_REALS, as_real), (_FLAGS, as_flag):
            for name in names:
                if (value := getattr(self, name)) is not None or name not in _OPTIONAL:
                    object.__setattr__(self, name, convert(name, value))
        object.__setattr__(self, "stop_tokens", as_stop_tokens(self.stop_tokens))
        if self.rope_frequencies is not None:
            object.__setattr__(self, "rope_frequencies", tuple(map(float, self.rope_frequencies)))
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {list(choices)}, got {getattr(self, name)!r}")
            object.__setattr__(self, name, choices[choices.index(getattr(self, name))])
        self._check_attention()
        for name in ("dropout", "embedding_dropout", "attention_dropout"):
            check_probability(name, getattr(self, name) or 0.0)
        if self.head_dim is None and self.d_model % self.num_heads:
            raise ValueError(f"d_model must be a multiple of num_heads, got {self.d_model} and {self.num_heads}")
        if self.num_heads % self.kv_heads:
            raise ValueError(f"num_heads must be a multiple of num_kv_heads, got {self.num_heads} and {self.kv_heads}")
        if self.num_experts is not None and self.experts_per_token > self.num_experts:
            raise ValueError(f"experts_per_token must be at most {self.num_experts}, got {self.experts_per_token}")
        if self.positions == "rotary" and self.dim % 2:
            raise ValueError(f"rotary positions need an even head_dim, got {self.dim}")
        if not self.rope_base > 0:
            raise ValueError(f"rope_base must be positive, got {self.rope_base}")
        if self.rope_frequencies is not None and not 0 < len(self.rope_frequencies) <= self.dim // 2:
            raise ValueError(f"rope_frequencies must hold 1 to {self.dim // 2} values")

    def _check_attention(self) -> None:
        is_several = isinstance(self.attention, list | tuple)
        kinds: Any = self.attention if is_several else [self.attention]
        if not kinds or any(kind not in get_args(AttentionKind) for kind in kinds):
            raise ValueError(f'attention must be "softmax", "linear" or a tuple of those, got {self.attention!r}')
        object.__setattr__(self, "attention", tuple(map(str, kinds)) if is_several else str(self.attention))
        for name in ("window", "attention_dropout"):
            if getattr(self, name) and "softmax" not in kinds:
                raise ValueError(f"{name} applies to softmax attention, but every layer's attention is linear")

    def attention_kinds(self, layers: int) -> list[str]:
        """Of the self-attention in each of a stack's first layers."""
        kinds = (self.attention,) if isinstance(self.attention, str) else self.attention
        return [kinds[layer % len(kinds)] for layer in range(layers)]

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def dim(self) -> int:
        """The width of one head."""
        return self.head_dim or self.d_model // self.num_heads


def as_count(name: str, value: Any, least: int = 1) -> int:
    with suppress(TypeError):
        if not isinstance(value, bool) and (count := operator.index(value)) >= least:
            return count
    raise ValueError(f"{name} must be an int from {least} up, got {value!r}")


def as_real(name: str, value: Any) -> float:
    if not hasattr(value, "__float__") or isinstance(value, str):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def as_flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be a bool, got {value!r}")
    return bool(value)


def as_stop_tokens(stops: Any) -> tuple[int, ...]:
    is_several = isinstance(stops, Iterable) and getattr(stops, "ndim", 1) > 0
    try:
        return tuple(map(operator.index, stops if is_several else [stops]))
    except TypeError:
        raise TypeError(f"stop_tokens must be a token id or several, got {stops!r}") from None
