"""The decoding loop: one prefill over the packed prompts, then one step for each further token.

Both are functions of their input tensors and write the cache the same way however often they run, so `Graphs` can
warm up, capture and replay them. Each returns the next step's input, a state [2 or 3, batch] that stays on the device:
the chosen tokens, their positions and, with an encoder, the sources' lengths.
"""

import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, nullcontext
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from fusedformer.graphs import Graphs, can_replay
from fusedformer.kernels.runtime.arguments import autocast_dtype
from fusedformer.layer.patches import why_patched
from fusedformer.layer.weights import project
from fusedformer.packing import bucket

from .blocks import has_plain_children
from .cache import Cache, Workspace
from .config import as_count, as_stop_tokens
from .layout import Layout
from .prompts import Prompts, unpacked
from .sampling import NO_TOKEN, Sampling

MAX_PREFILL_TOKENS = 8192  # to replay as a graph; beyond this the GPU's work outlasts the launches
STEPS_BETWEEN_LOOKS = 8  # a look for stop tokens makes the GPU wait for Python


class Generation:
    """One call of `generate` or `stream`. The keywords are those of `CausalLM.generate`."""

    def __init__(
        self,
        model: Any,
        prompts: Prompts,
        sources: Prompts | None,
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        generator: torch.Generator | None = None,
        stop_tokens: int | Iterable[int] | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        max_new_tokens = as_count("max_new_tokens", max_new_tokens, least=0)
        if prompts.longest + max_new_tokens > model.config.max_length:
            raise ValueError(
                f"the cache would be full: a prompt of {prompts.longest} tokens and max_new_tokens={max_new_tokens} "
                f"exceed the model's max_length of {model.config.max_length}"
            )
        self.stop_tokens = frozenset(as_stop_tokens(model.config.stop_tokens if stop_tokens is None else stop_tokens))
        self.model, self.prompts, self.sources, self.count = model, prompts, sources, max_new_tokens
        self.sampling, self.cuda_graphs = Sampling(temperature, top_k, top_p, generator), cuda_graphs

    def result(self) -> Any:
        on_cpu = self.model.embedding.weight.is_cpu
        every = self.count if not self.stop_tokens else 1 if on_cpu else STEPS_BETWEEN_LOOKS
        return self.prompts.followed_by(list(self.steps(every)), self.stop_tokens)

    def steps(self, every: int = 1) -> Iterator[list[int]]:
        """Each step's tokens, fetched `every` steps at once. A sequence that has stopped repeats its stop token."""
        stops, tokens = self.stop_tokens, [-1] * self.prompts.batch
        if not tokens or not self.count:
            return
        with closing(self._states()) as states:
            while chunk := list(islice(states, every)):
                for step in torch.stack(chunk)[:, 0].tolist():
                    tokens = [old if old >= 0 and old in stops else new for old, new in zip(tokens, step, strict=True)]
                    if NO_TOKEN in tokens:
                        raise RuntimeError(
                            f"cannot choose the next token of sequence {tokens.index(NO_TOKEN)}: its logits hold NaN "
                            "or +inf, or are all -inf. Check the weights, and in float16 whether activations overflow"
                        )
                    yield tokens.copy()
                    if stops.issuperset(tokens):
                        return

    @torch.no_grad()
    def _states(self) -> Generator[Tensor, None, None]:
        model, batch, sources = self.model, self.prompts.batch, self.sources
        weight = model.embedding.weight.detach()
        device, dtype = weight.device, (weight.dtype != torch.float64 and autocast_dtype(weight)) or weight.dtype
        replay = self.cuda_graphs and can_replay(weight)
        sides = [self.prompts] if sources is None else [self.prompts, sources]
        capacities = (self.prompts.longest + self.count, 0 if sources is None else sources.longest)
        if replay:  # so that few shapes occur
            capacities = (
                bucket(capacities[0], batch, True)[0],
                capacities[1] and bucket(capacities[1], batch, True)[0],
            )
        draws, variant = self.sampling.draws(self.count, batch, device), (batch, capacities, self.sampling.variant)

        with model.workspace.borrow() if replay else nullcontext(Workspace()) as workspace:
            cache = workspace.cache(model.config, batch, capacities, dtype, device)

            def advance(graphs: Graphs | None, logits_of: Callable[..., Any], step: int, *inputs: Tensor) -> Tensor:
                def function(*tensors: Tensor) -> Tensor:
                    logits, *rest = logits_of(model, cache, *tensors[: len(inputs)])
                    return torch.stack([self.sampling.choose(logits, None if draws is None else tensors[-1]), *rest])

                tensors, state = inputs if draws is None else (*inputs, draws[step]), None
                if graphs is not None:
                    graphs.check_weights()
                    state = graphs.run(model, lambda: function if _can_capture(model) else None, variant, *tensors)
                return function(*tensors) if state is None else state

            small = replay and sum(side.count for side in sides) <= MAX_PREFILL_TOKENS
            packed, documents = (
                [side.packed(device, small) for side in sides],
                bucket(0, batch, True)[1] if small else batch,
            )
            state = advance(workspace.prefills if small else None, functools.partial(prefill, documents), 0, *packed)
            yield state
            for step in range(1, self.count):
                state = advance(workspace.steps if replay else None, decode, step, state)
                yield state


def _can_capture(model: Any) -> bool:
    """A replay runs no Python, so it would skip a hook on a child or a patch of the model's own `embed`."""
    return has_plain_children(model) and not why_patched(model)


def prefill(documents: int, model: Any, cache: Cache, prompts: Tensor, *sources: Tensor) -> tuple[Tensor, ...]:
    """Fill the cache from packed prompts. Returns the logits after each, and the rest of the state."""
    batch, memory, source = cache.own.shape[2], None, None
    if sources:
        tokens, source = unpacked(sources[0], documents)
        memory = model.encoder(model.embed(tokens), source)
    tokens, layout = unpacked(prompts, documents)
    hidden = model.decoder(model.embed(tokens), layout, memory, source, cache)
    bounds = [side.cu_seqlens[: batch + 1] for side in (layout, source) if side and side.cu_seqlens is not None]
    return project(model.head, hidden[0].index_select(0, bounds[0][1:] - 1)), *(each.diff() for each in bounds)


def decode(model: Any, cache: Cache, state: Tensor) -> tuple[Tensor, ...]:
    """Append each sequence's newest token to the cache. Returns the logits after it, and the rest of the state."""
    tokens, positions, *source_lengths = state.unbind()
    lengths = positions + 1
    layout = Layout(positions[:, None], cached_lengths=lengths)
    source = layout._replace(cached_lengths=source_lengths[0]) if source_lengths else None
    tokens = tokens.clamp(min=0)  # The host learns of `NO_TOKEN` only some steps later.
    hidden = model.decoder(model.embed(tokens[:, None]), layout, None, source, cache)
    return project(model.head, hidden[:, 0]), lengths, *source_lengths
