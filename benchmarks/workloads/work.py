"""What every kind of work provides, and how one provider's call is made from it."""

import copy
import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

import fusedformer as ff
from fusedformer.benchmarks import compat

OURS = "fusedformer"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
VARYING_SETS = 4
Module = TypeVar("Module", bound=nn.Module)


class Unsupported(Exception):
    """The provider cannot do this work; the message says why."""


class Redundant(Exception):
    """The provider runs the same code as another here, so it is left out."""


class Inputs(SimpleNamespace):
    """One set of inputs. Training differentiates `leaves`, given `upstream`. Hashes by identity."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def changed(self, **fields: Any) -> "Inputs":
        return Inputs(**vars(self) | fields)


class Cost(NamedTuple):
    """The least that one call must do. Padding and hidden scores do not count."""

    tokens: float
    flops: float = 0
    bytes: float = 0


class Provider(NamedTuple):
    """One way to do a piece of work: ours, or a peer that we are compared with."""

    forward: Callable[[Inputs], Tensor]
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # a setting, entered outside the timed region
    compiled: bool = False  # uses torch.compile or an autotuner, so that it is slow to start
    searches: bool = False  # compiles and times dozens of tiles, which in training takes minutes
    graphed: bool = False  # the whole call is replayed as a CUDA graph
    bulky: bool = False  # may fill the GPU's memory, so it never runs beside another case
    proof: Callable[[Callable[[], object]], None] | None = None  # raises unless the call takes the path it claims
    slack: float = 1  # widens the tolerance for a known approximation
    reference: Callable[[Inputs], list[Tensor]] | None = None  # in place of the work's, if it computes another function


@dataclass(frozen=True, kw_only=True)
class Work(ABC):
    """The sizes and settings of one case. It holds no tensors."""

    dtype: str = "bf16"
    train: bool = False  # forward and backward
    dropout: float = 0.0

    slack: ClassVar[float] = 1  # The tolerance is multiplied by this, which deep models need.
    sets: ClassVar[int] = 3  # Timed calls take this many sets of inputs in turn, unless the work `varies`.
    # An operator is 0, a model 1, generation 2 and serving 3. Larger work is compiled sooner and timed later.
    size_class: ClassVar[int] = 0
    needs: ClassVar[str] = ""  # an optional package without which our own call cannot run

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {self.dtype!r}")

    @property
    @abstractmethod
    def shape(self) -> str:
        """The sizes, in a few words."""

    @abstractmethod
    def small(self) -> Self:
        """The same kind of work at a size that Triton's interpreter finishes in a second or two."""

    def weights(self, device: torch.device) -> Any:
        """What the input sets share."""
        return None

    @abstractmethod
    def inputs(self, device: torch.device, weights: Any) -> Inputs: ...

    @property
    def varies(self) -> bool:
        """Whether the number of tokens differs from call to call, so that all but the first set are `redrawn`."""
        return False

    @property
    def period(self) -> int:
        """After this many timed calls the inputs repeat."""
        return VARYING_SETS if self.varies else self.sets

    def redrawn(self, inputs: Inputs) -> Inputs:
        """The same values with new random lengths. It takes little memory."""
        raise NotImplementedError

    @abstractmethod
    def cost(self, inputs: Inputs) -> Cost: ...

    @abstractmethod
    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        """Our public call."""

    @abstractmethod
    def peers(self) -> dict[str, Provider]: ...

    @abstractmethod
    def reference(self, inputs: Inputs) -> list[Tensor]:
        """What `excerpt` should return: textbook code in `exact_dtype`, without dropout."""

    def excerpt(self, inputs: Inputs, results: list[Tensor]) -> list[Tensor]:
        """The part of a call's output and gradients that is checked."""
        return results

    def hidden_tiles(self, inputs: Inputs) -> float | None:
        """The share of 128 x 128 score tiles that the mask hides whole, or None where there is no attention."""
        return None

    @property
    def label(self) -> str:
        dropout = f" p{self.dropout:g}" if self.dropout else ""
        return f"{self.shape} {self.dtype}{dropout} {'train' if self.train else 'forward'}"

    @property
    def torch_dtype(self) -> torch.dtype:
        return DTYPES[self.dtype]

    @property
    def exact_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype == "fp32" else torch.float32

    def randn(self, device: torch.device, *shape: int, std: float = 1.0) -> Tensor:
        return torch.empty(shape, device=device, dtype=self.torch_dtype).normal_(std=std).requires_grad_(self.train)

    def input_sets(self, device: torch.device, count: int | None = None) -> list[Inputs]:
        torch.manual_seed(0)
        weights = self.weights(device)
        first = self.inputs(device, weights)
        others = range((count or self.period) - 1)
        return [first, *(self.redrawn(first) if self.varies else self.inputs(device, weights) for _ in others)]

    def providers(self, on_gpu: bool = True) -> dict[str, Provider]:
        """Ours and the peers. Each call gives new ones, with nothing prepared."""
        ours = {OURS: Provider(self.fusedformer(), lambda: ff.backend("triton"))}
        if on_gpu:
            ours[f"{OURS}-auto"] = Provider(self.fusedformer(), lambda: ff.backend("auto"), proof=_leaves_the_kernels)
        else:
            ours[f"{OURS}-torch"] = Provider(self.fusedformer(), lambda: ff.backend("torch"))
        return ours | self.peers()

    @contextmanager
    def running(self, provider: Provider) -> Iterator[None]:
        with torch.set_grad_enabled(self.train), provider.context():
            yield

    def step(self, provider: Provider, inputs: Inputs) -> list[Tensor]:
        """One call, inside `running`: the output and, in training, the gradients."""
        out = provider.forward(inputs)
        return [out.detach(), *torch.autograd.grad(out, inputs.leaves, inputs.upstream)] if self.train else [out]

    def call(self, device: torch.device | str, provider: str = OURS) -> Callable[[], list[Tensor]]:
        """One provider's whole call on one input set, ready to run. `device` may be "meta"."""
        chosen, (inputs,) = self.providers()[provider], self.input_sets(torch.device(device), 1)

        def call() -> list[Tensor]:
            with self.running(chosen):
                return self.step(chosen, inputs)

        return call


def _leaves_the_kernels(call: Callable[[], object]) -> None:
    """Raise `Redundant` unless `backend("auto")` gives PyTorch some call that `backend("triton")` does not."""
    with ff.record_paths() as automatic:
        call()
    with ff.backend("triton"), ff.record_paths() as strict:
        call()
    if not {path for path in automatic if path.backend == "torch"} - set(strict):
        raise Redundant


@functools.cache
def compiled(function: Callable[..., Any], whole: bool = True, tuned: bool = False) -> Callable[..., Any]:
    """One compiled version a process, specialised to each size that is not `varying`.

    A graph break is an error, not a slow peer, unless the function cannot be compiled `whole`.
    `tuned` has Inductor time its candidates for FlexAttention's tiles.
    """
    compat.allow_recompiles()
    options: Any = {"max_autotune": True, "max_autotune_gemm_backends": "ATEN"} if tuned else None
    return torch.compile(function, fullgraph=whole, dynamic=False if whole else None, options=options)


def varying(x: Tensor, dim: int = 0) -> Tensor:
    """Mark `dim` as a number of tokens, so that one compilation serves every batch."""
    if not torch.compiler.is_compiling():
        compat.mark_dynamic(x, dim)
    return x


@functools.cache
def optional(module: str, device: torch.device) -> Any:
    """A module of a peer's GPU kernels, which need not be installed."""
    if not find_spec(module.partition(".")[0]):
        raise Unsupported("not installed")
    if device.type != "cuda":
        raise Unsupported("needs a GPU")
    return importlib.import_module(module)


def twin(model: Module) -> Module:
    """A copy that shares the parameters, so that it can be fused while the original stays stock."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
