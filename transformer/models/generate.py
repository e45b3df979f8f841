"""`generate` and `stream`, on the decoding loop. With an encoder, a state's third row is the sources' lengths."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fusedformer.generation.loop import STEPS_BETWEEN_LOOKS, Decoding, Results
from fusedformer.generation.prompts import Packed
from fusedformer.generation.workspace import Workspace
from fusedformer.graphs.capture import CAPTURING
from fusedformer.graphs.store import can_replay
from fusedformer.kernels.runtime.arguments import autocast_dtype
from fusedformer.layer.patches import why_patched
from fusedformer.layer.weights import project
from fusedformer.packing import bucket

from .blocks import has_plain_children
from .cache import Cache
from .config import as_count, as_stop_tokens
from .layout import Layout
from .prompts import Prompts
from .sampling import NO_TOKEN, Sampling


class Generation(Decoding):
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
        self.choice, self.width = self.sampling.variant, model.config.d_model

    def result(self) -> Any:
        on_cpu = self.model.embedding.weight.is_cpu
        every = self.count if not self.stop_tokens else 1 if on_cpu else STEPS_BETWEEN_LOOKS
        return self.prompts.followed_by(list(self.steps(every)), self.stop_tokens)

    def steps(self, every: int = 1) -> Iterator[list[int]]:
        """Each step's tokens, fetched `every` steps at once. A sequence that has stopped repeats its stop token."""
        stops, tokens = self.stop_tokens, [-1] * self.prompts.batch
        if not tokens or not self.count:
            return
        weight = self.model.embedding.weight.detach()
        with torch.no_grad():
            self.device, self.replays = weight.device, self.cuda_graphs and can_replay(weight)
        with self.model.workspace.borrow() if self.replays else nullcontext(Workspace()) as workspace:
            for state in self.states(workspace, every):
                pairs = zip(tokens, state[0].tolist(), strict=True)
                tokens = [old if old >= 0 and old in stops else new for old, new in pairs]
                if NO_TOKEN in tokens:
                    raise RuntimeError(
                        f"cannot choose the next token of sequence {tokens.index(NO_TOKEN)}: its logits hold NaN "
                        "or +inf, or are all -inf. Check the weights, and in float16 whether activations overflow"
                    )
                yield tokens.copy()
                if stops.issuperset(tokens):
                    return

    def begin(self) -> Tensor:
        batch, sources, weight = self.prompts.batch, self.sources, self.model.embedding.weight
        dtype = (weight.dtype != torch.float64 and autocast_dtype(weight)) or weight.dtype
        own, memory = self.prompts.longest + self.count, 0 if sources is None else sources.longest
        if self.replays:  # so that few shapes occur
            own, memory = bucket(own, batch, True)[0], memory and bucket(memory, batch, True)[0]
        self.cache = Cache.of(self.workspace, self.model.config, batch, (own, memory), dtype, self.device)
        with CAPTURING:
            self.draws = self.sampling.draws(self.count, batch, self.device)
        return self.run_prefill(*((side.tokens, side.padding) for side in (self.prompts, sources) if side is not None))

    def prefill(self, *prompts: Packed) -> Results:
        model, memory, source = self.model, None, None
        layout, *sources = (Layout(side.positions, side.cu_seqlens, side.rows) for side in prompts)
        if sources:
            memory = model.encoder(model.embed(prompts[1].ids[None]), source := sources[0])
        hidden = model.decoder(model.embed(prompts[0].ids[None]), layout, memory, source, self.cache)
        bounds = [side.cu_seqlens[: self.prompts.batch + 1] for side in prompts]
        return project(model.head, hidden[0].index_select(0, bounds[0][1:] - 1)), *(each.diff() for each in bounds)

    def step(self, state: Tensor) -> Results:
        tokens, positions, *source_lengths = state.unbind()
        model, lengths = self.model, positions + 1
        layout = Layout(positions[:, None], cached_lengths=lengths)
        source = layout._replace(cached_lengths=source_lengths[0]) if source_lengths else None
        tokens = tokens.clamp(min=0)  # The host learns of `NO_TOKEN` only some steps later.
        hidden = model.decoder(model.embed(tokens[:, None]), layout, None, source, self.cache)
        return project(model.head, hidden[:, 0]), lengths, *source_lengths

    def choose(self, results: Results, draw: Tensor | None) -> Tensor:
        return torch.stack([self.sampling.choose(results[0], draw), *results[1:]])

    def can_capture(self) -> bool:
        return has_plain_children(self.model) and not why_patched(self.model)
