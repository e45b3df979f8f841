"""`compare`: times a model stock and fused, and measures how far their results differ.

There is only ever one model. It goes from stock to fused and back by restoring a saved state of its modules.
"""

import copy
import inspect
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from statistics import median
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer import timing
from fusedformer.fuse import explain, fuse, unfuse
from fusedformer.kernels.runtime.backend import record_paths
from fusedformer.quantize import Scheme, check_scheme, quantize
from fusedformer.unchanged import SavedState, preserving, reachable

ROUNDS, FEWEST_ROUNDS = 7, 3
SAMPLE_SECONDS = 0.05  # A side's turn in a round lasts at least this long.
WARM_SECONDS = 5.0  # This limits each side's warm-up, not counting the first call, which compiles.
CALLS_UNTIL_A_GRAPH = 3  # A small call may run PyTorch's operators at first, and the kernels once it is captured.
TIMING_SECONDS = 10.0  # After this long, only the fewest rounds are completed.

Named = dict[str, Tensor]  # The keys are paths, such as ".hidden_states.0".


class Measurement(NamedTuple):
    """One call of the stock or the fused model."""

    samples: list[float]  # seconds, one for each round
    peak_bytes: int  # beyond the weights and the arguments

    @property
    def seconds(self) -> float:
        return median(self.samples)


@dataclass(frozen=True, repr=False)
class Report:
    """What `compare` found. It prints as a table."""

    stock: Measurement
    fused: Measurement
    output_error: float
    gradient_error: float | None  # None for inference
    device: str
    explanation: str  # the text of `explain`
    note: str  # empty if a kernel ran
    scheme: str | None = None  # in which the fused side was quantised

    @property
    def speedup(self) -> float:
        """The stock time divided by the fused time."""
        return self.stock.seconds / self.fused.seconds

    @property
    def error(self) -> float:
        """The relative error at real positions: the larger of the outputs' and the gradients'."""
        return max(self.output_error, self.gradient_error or 0.0)

    def __repr__(self) -> str:
        lines = [f"{'':13}{'time, ms':>12}{'fastest to slowest':>24}{'peak memory, MiB':>20}"]
        for name, side in ("stock", self.stock), (self.scheme or "fused", self.fused):
            spread = f"{min(side.samples) * 1e3:,.2f} to {max(side.samples) * 1e3:,.2f}"
            lines.append(f"{name:13}{side.seconds * 1e3:12,.2f}{spread:>24}{side.peak_bytes / 2**20:20,.1f}")
        work, errors = "inference", f"{self.output_error:.1e} in outputs"
        if self.gradient_error is not None:
            work, errors = "forward and backward", f"{errors}, {self.gradient_error:.1e} in gradients"
        lines += ["", f"Speedup:    {self.speedup:.2f}x ({work})"]
        lines += [f"Difference: {errors} (relative, at real positions, with dropout off)", f"Device:     {self.device}"]
        lines += [f"Note:       {self.note}"] if self.note else []
        return "\n".join([*lines, "", "What was fused:", *(f"  {line}" for line in self.explanation.splitlines())])


def compare(
    model: nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    train: bool = False,
    scheme: Scheme | None = None,
    **fuse_options: Any,
) -> Report:
    """Time `model(*args, **kwargs)` stock and fused, and compare the results. Print the report, or read its fields.

    The model, the arguments and the random generators are left as they were, even if a call raises.

    Args:
        train: time the forward and backward passes in training mode, and compare gradients too.
        scheme: the fused side is quantised in this scheme too, as by `quantize`. It takes memory beside the model's.
        fuse_options: passed to `fuse`. Without any, a model that is already fused is timed with the options it has.
    """
    kwargs = {} if kwargs is None else kwargs
    _check_arguments(model, args, kwargs, train)
    if scheme is not None:
        check_scheme(scheme)
        if train:
            raise ValueError("a quantised model cannot be trained, so scheme does not go with train=True")
    call, original = _Call(model, args, kwargs, train), SavedState(model)
    with preserving(model, call.devices) as rewind, torch.inference_mode(False), torch.set_grad_enabled(train):
        unfuse(model)
        stock, is_as_given = SavedState(model), original.is_modified() and not fuse_options
        fused = original if is_as_given else SavedState(fuse(model, **fuse_options))
        if scheme is not None:
            fused.restore()
            fused = SavedState(quantize(model, scheme))

        def switch_to(state: SavedState, training: bool = train) -> None:
            state.restore()
            for module in model.modules():  # Some models override `train` to merge adapters into their weights.
                module.training = training

        peaks, results = [], []
        for state in stock, fused:
            switch_to(state)
            with record_paths() as paths, torch.compiler.set_stance("force_eager"):  # Compiled code records no paths.
                for _ in range(CALLS_UNTIL_A_GRAPH if state is fused and call.devices[0].type == "cuda" else 1):
                    call.seconds()
            explanation = str(explain(model))
            call.seconds()
            timing.repeat(call.seconds, WARM_SECONDS)
            peaks.append(timing.peak_bytes(call.devices, call.prepare()))
            rewind()
            switch_to(state, training=False)
            results.append(call.results())
        samples: dict[SavedState, list[float]] = {stock: [], fused: []}
        end = time.perf_counter() + TIMING_SECONDS
        for index in range(ROUNDS):
            if index < FEWEST_ROUNDS or time.perf_counter() < end:
                for state in (fused, stock) if index % 2 else (stock, fused):
                    switch_to(state)
                    samples[state].append(call.sample())

    (outputs, gradients), (fused_outputs, fused_gradients) = results
    names = outputs.keys() | fused_outputs.keys()
    reasons = "; ".join(dict.fromkeys(path.reason for path in paths)) or "no call reached an operator of ours"
    note = f"No kernel ran, because {reasons}. These times say nothing about the kernels."
    return Report(
        stock=Measurement(samples[stock], peaks[0]),
        fused=Measurement(samples[fused], peaks[1]),
        output_error=max(_relative_error([(outputs.get(name), fused_outputs.get(name))]) for name in names),
        # Gradients count as one vector, because some are zero but for rounding, such as that of the keys' bias.
        gradient_error=_relative_error(list(zip(gradients, fused_gradients, strict=True))) if train else None,
        device=", ".join(map(timing.device_name, call.devices)),
        explanation=explanation,
        note="" if any(path.backend == "triton" for path in paths) else note,
        scheme=scheme,
    )


def _check_arguments(model: Any, args: Any, kwargs: Any, train: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(args, tuple | list):
        hint = "kwargs=inputs" if isinstance(args, Mapping) else "args=(x,)"
        raise TypeError(f"args must be a tuple of positional arguments, got {type(args).__name__}; write {hint}")
    if not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a mapping of keyword arguments, got {type(kwargs).__name__}")
    if not isinstance(train, bool):
        raise TypeError(f"train must be True or False, got {train!r}")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("the model has lazy modules, which a call would change; call it once first")


class _Call:
    """The user's call. Each one gets its own copy of the arguments, so a KV cache among them does not grow."""

    def __init__(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], train: bool) -> None:
        self.model, self.arguments, self.train = model, (tuple(args), dict(kwargs)), train
        self.shared = {id(x): x for x in (*model.modules(), *model.parameters())}
        self.inputs = [x for x in reachable(self.arguments) if isinstance(x, Tensor) and id(x) not in self.shared]
        devices = dict.fromkeys(x.device for x in (*model.parameters(), *self.inputs))
        if devices and all(device.type == "meta" for device in devices):
            raise ValueError("the model and its arguments are on the meta device, where nothing is computed")
        self.devices = [device for device in devices if device.type not in ("cpu", "meta")] or [torch.device("cpu")]
        self.padding = _Padding(model, args, kwargs)
        self.upstream: dict[tuple[str, torch.Size], Tensor] = {}

    def prepare(self) -> Callable[[], tuple[Named, Sequence[Tensor | None]]]:
        """One call, ready to be measured. It returns the outputs and the gradients."""
        torch.clear_autocast_cache()  # A real step enters autocast anew, and so casts the weights again.
        inputs = {id(x): x.detach().clone().requires_grad_() for x in self.inputs if x.requires_grad}
        args, kwargs = copy.deepcopy(self.arguments, self.shared | inputs)
        leaves = [x for x in (*self.model.parameters(), *inputs.values()) if x.requires_grad]

        def call() -> tuple[Named, Sequence[Tensor | None]]:
            outputs = dict(_tensors(self.model(*args, **kwargs)))
            if not outputs:
                raise ValueError("the model returned no tensor, alone or in tuples, lists, dicts or dataclasses")
            return outputs, self._backward(outputs, leaves) if self.train else ()

        return call

    def _backward(self, outputs: Named, leaves: list[Tensor]) -> Sequence[Tensor | None]:
        """Starts from the model's `loss`, or else from a fixed random gradient at every output's real positions."""
        roots = {name: x for name, x in outputs.items() if x.requires_grad}
        if not roots or not leaves:
            raise ValueError("train=True needs an output that requires grad, but the model has none")
        roots = {".loss": roots[".loss"]} if ".loss" in roots else roots
        for name, x in roots.items():
            if (name, x.shape) not in self.upstream:
                noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)) if x.dim() else torch.ones(())
                self.upstream[name, x.shape] = self.padding.zeroed(name, noise.to(x))
        upstream = [self.upstream[name, x.shape] for name, x in roots.items()]
        with torch.autocast(self.devices[0].type, enabled=False):
            return torch.autograd.grad(list(roots.values()), leaves, upstream, allow_unused=True)

    def seconds(self) -> float:
        return timing.seconds_per_call(self.devices, self.prepare())

    def sample(self) -> float:
        """One side's time in a round. A short first call is left out, because it refills the caches."""
        end = time.perf_counter() + SAMPLE_SECONDS
        times = [self.seconds()]
        while time.perf_counter() < end:
            times.append(self.seconds())
        return median(times[1:] or times)

    def results(self) -> tuple[Named, list[Tensor | None]]:
        """The outputs, with zeros at padded positions, and the gradients. They wait on the CPU."""
        for module in self.model.modules():
            if self.train and isinstance(module, nn.RNNBase):  # cuDNN has a backward only in training mode.
                module.training, module.dropout = True, 0.0
        outputs, gradients = self.prepare()()
        outputs = {name: self.padding.zeroed(name, x.detach().to("cpu", copy=True)) for name, x in outputs.items()}
        return outputs, [None if x is None else x.cpu().to_dense() for x in gradients]


def _tensors(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{path}.{key}")
    elif is_dataclass(value) or isinstance(value, SimpleNamespace):
        yield from _tensors(getattr(value, "__dict__", None), path)


class _Padding:
    """Finds the padded positions of each output from the masks among the arguments."""

    def __init__(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        names = _positional_names(model)
        given = _tensors({names.get(index, index): value for index, value in enumerate(args)} | dict(kwargs))
        named = {path.rpartition(".")[2]: x for path, x in given}
        tokens = named.get("input_ids", named.get("inputs_embeds"))
        self.source: list[Tensor] = []  # These are True at padded positions.
        self.target: list[Tensor] = []
        for name, mask in named.items():
            side = self.target if name.startswith(("decoder_", "tgt_", "target_")) else self.source
            if name in ("attention_mask", "decoder_attention_mask") and mask.dim():
                side.append(mask < 0 if (mask < 0).any() else mask == 0)
                if tokens is not None and tokens.dim() > 1:  # With a KV cache, the mask covers earlier tokens too.
                    side.append(side[-1][..., -tokens.shape[1] :])
            elif name.endswith("key_padding_mask") or name in ("padding", "source_padding", "target_padding"):
                side.append(mask != 0)
        is_pair = "tgt" in named or {"source", "target"} <= named.keys()
        self.has_target = is_pair or getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        self.is_batch_first = all(getattr(module, "batch_first", True) for module in model.modules())

    def zeroed(self, name: str, x: Tensor) -> Tensor:
        """The output of this name, with zeros wherever the first mask that fits its shape marks padding."""
        is_source = "encoder" in name or "memory" in name
        for mask in self.source if is_source else self.target + ([] if self.has_target else self.source):
            layouts = [mask]
            if mask.dim() == 2:
                layouts = [mask, mask.T] if self.is_batch_first else [mask.T, mask]
                if x.dim() == 4:  # [batch, heads, length, ...]
                    layouts.insert(0 if "attentions" in name else 2, mask[:, None].expand(-1, x.shape[1], -1))
                layouts.append(mask.flatten())
            for padded in layouts:
                if x.shape[: padded.dim()] == padded.shape:
                    return x.masked_fill(padded.to(x.device)[(..., *[None] * (x.dim() - padded.dim()))], 0)
        return x


def _positional_names(model: nn.Module) -> dict[int, str]:
    """A wrapper that takes only `*args`, such as that of `torch.compile`, has the names of the module inside it."""
    for module in model.modules():
        parameters = inspect.signature(module.forward).parameters.values()
        if names := [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]:
            return dict(enumerate(names))
    return {}


def _relative_error(pairs: list[tuple[Tensor | None, Tensor | None]]) -> float:
    """The error in the 2-norm, over (stock, fused) pairs. None stands for zeros. Equal infinities and NaNs agree."""
    difference = size = 0.0
    for pair in pairs:
        if present := [x for x in pair if x is not None]:
            if present[0].shape != present[-1].shape:
                return math.inf
            dtype = torch.promote_types(present[0].dtype, torch.float32)
            stock, fused = (torch.zeros((), dtype=dtype) if x is None else x.to(dtype) for x in pair)
            agree = torch.isclose(stock, fused, rtol=0, atol=0, equal_nan=True)
            difference = math.hypot(difference, (fused - stock).masked_fill_(agree, 0).norm().item())
            # Logits that are masked with the lowest finite value would hide every difference.
            size = math.hypot(size, stock.where(stock.abs() < 1e15, 0).norm().item())
    return 0.0 if not difference else difference / size if size and not math.isnan(difference) else math.inf
