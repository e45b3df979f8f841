"""A model's own `generate` on the decoding loop, in place of the stock loop for greedy search and sampling."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import MaxLengthCriteria
from transformers.generation import GenerateDecoderOnlyOutput

from fusedformer.generation.loop import STEPS_BETWEEN_LOOKS, Decoding, Results
from fusedformer.generation.prompts import Packed
from fusedformer.generation.workspace import Part, Workspace
from fusedformer.graphs.store import can_replay_on
from fusedformer.huggingface import compat
from fusedformer.huggingface.caches import Slots, StaticCache
from fusedformer.huggingface.capturable import changing_ropes
from fusedformer.huggingface.decoder import Probe, cache_name, rotary_of, run_decoder, why_not_replayed, windows_of
from fusedformer.huggingface.reads import RECORDED
from fusedformer.huggingface.sampling import Greedy, Sampler
from fusedformer.packing import bucket, is_on_the_right, to_host

_FIRST_STEPS = 256  # The cache starts with room for so many new tokens, and doubles when it is full.


class Request(NamedTuple):
    """What `generate` has prepared for its loop."""

    input_ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    streamer: Any
    inputs: dict[str, Any]  # the forward's other arguments


class Prompts(NamedTuple):
    """A request's prompts on the host, with the part that its cache already holds."""

    tokens: np.ndarray | None  # [batch, columns], or None for embeddings
    padding: np.ndarray
    cached: int  # columns
    windows: tuple[int | None, ...]
    longest: int  # real tokens
    wanted: int  # the most new tokens


def read_request(model: Any, request: Request, probe: Any) -> Prompts | str:
    """The prompts, or why the stock loop has to run. This is the call's only sync before its steps."""
    input_ids, _, criteria, config, _, inputs = request
    given = {name: x for name, x in inputs.items() if x is not None and not (x is False and name in RECORDED)}
    cache, mask, positions, embeds = (
        given.pop(name, None) for name in (cache_name(model), "attention_mask", "position_ids", "inputs_embeds")
    )
    given.pop("tokenizer", None)  # It is for the stop strings. `generate` hands it on, and the forward ignores it.
    uses_cache, kept = given.pop("use_cache", False), given.pop("logits_to_keep", 1)
    if not uses_cache or type(kept) is not int or kept != 1:
        return "it is to run without a cache, or to compute further logits"
    if given:
        return f"it is given {next(iter(given))}"
    if any(getattr(each, name, False) for each in (config, model.config) for name in RECORDED) or config.is_assistant:
        return "it records what its layers compute, or assists another model"
    if (windows := windows_of(cache, model.config.num_hidden_layers)) is None:
        return f"its cache is a {type(cache).__name__} that does more than keep keys and values"
    if not any(type(each) is MaxLengthCriteria for each in criteria) or not len(input_ids):
        return "it has no max_length, or no prompt"
    cached, length = cache.get_seq_length(), (input_ids if embeds is None else embeds).shape[1]
    shape = (len(input_ids), 0 if positions is None else positions.shape[-1])
    if shape[1] <= cached or shape[1] not in (length, cached + length) or (cached and config.prefill_chunk_size):
        return "its position_ids do not span the cache and the prompt"
    if positions.shape not in (shape, (1, shape[1])) or (mask is not None and mask.shape != shape):
        return "its attention_mask or position_ids have an unusual shape"
    tokens, numbers, *real = to_host(input_ids, positions, *([] if mask is None else [mask != 0]))
    padding = ~real[0] if real else np.zeros(shape, bool)
    if padding[:, -1].any() or (numbers != (~padding).cumsum(1) - 1)[~padding].any():
        return "its prompts are padded on the right, or have positions of their own"
    if (any(windows) or vars(model.config).get("sliding_window")) and not is_on_the_right(~padding):
        return "a window would count the padding inside its prompts"
    if not padding.any() and not _replays(model):  # Run eagerly, our loop gains only by dropping padding.
        return "no CUDA graph can run here, and there is no padding to drop"
    wanted = max(min(each.max_length for each in criteria if type(each) is MaxLengthCriteria) - input_ids.shape[1], 1)
    longest = int((~padding).sum(1).max())
    prompts = Prompts(tokens if embeds is None else None, padding, cached, windows, longest, wanted)
    is_fresh = not compat.is_users_cache(cache) and not config.prefill_chunk_size
    return _why_length_matters(model, probe, prompts, is_fresh) or prompts


def _why_length_matters(model: Any, probe: Probe, prompts: Prompts, is_fresh: bool) -> str:
    """Some models change once a text exceeds a certain length. Our loop takes the calls that stay on one side of it."""
    columns, rotary = prompts.padding.shape[1], rotary_of(model)
    limit = compat.length_that_drops_cache(model)  # Dropping an empty cache of `generate`'s own changes nothing.
    if limit is not None and (columns if is_fresh else prompts.cached) <= limit < columns + prompts.wanted - 1:
        return f"it starts a new cache beyond {limit} tokens"
    for layer_type, kind in changing_ropes(rotary).items():
        settings = rotary.config.rope_parameters if layer_type is None else rotary.config.rope_parameters[layer_type]
        limit = settings["original_max_position_embeddings"] if kind == "longrope" else rotary.original_max_seq_len
        is_on_one_side = prompts.longest + prompts.wanted <= limit or (kind == "longrope" and prompts.longest > limit)
        if not (is_on_one_side and probe.tables and kind in ("longrope", "dynamic")):
            return f'its rotary frequencies, of the kind "{kind}", may change during the call'
    return ""


def _replays(model: Any) -> bool:
    return can_replay_on(model.get_input_embeddings().weight)


class Generation(Decoding):
    def __init__(self, model: Any, probe: Probe, request: Request, prompts: Prompts) -> None:
        self.model, self.device, self.width = model, model.device, model.config.hidden_size
        self._probe, self._request, self._prompts = probe, request, prompts
        input_ids, processors, criteria, config, _, inputs = request
        self._cache = inputs[cache_name(model)]
        self._returns_cache = config.return_dict_in_generate or compat.is_users_cache(self._cache)
        self._longest, max_length = prompts.longest, input_ids.shape[1] + prompts.wanted
        self.count = min(prompts.wanted, self._check_prompts())
        # `Greedy` feeds no padding to a sequence that has ended, which would show in a returned cache. Nor does it call
        # the criterion that warns of excess length.
        is_too_long = max_length > getattr(model.config, "max_position_embeddings", max_length)
        is_greedy = not (self._returns_cache or is_too_long) and Greedy.serves(processors, criteria, config)
        self._sampler = Greedy(input_ids, criteria, config) if is_greedy else Sampler(*request[:4])
        self.choice, self.replays = self._sampler.choice, _replays(model)

    def run(self, workspace: Workspace) -> Any:
        streamer, prompts, steps, has_ended = self._request.streamer, self._prompts, 0, False
        # A step past the end would overwrite keys in a ring that the returned cache needs.
        wraps = self._returns_cache and any(size and size < self._longest + self.count for size in prompts.windows)
        # Such a step is given the padding token, which need not be in the vocabulary.
        can_pad = 0 <= (self._request.config.pad_token_id or 0) < len(self.model.get_input_embeddings().weight)
        runs_ahead = self.replays and self._sampler.may_run_ahead and can_pad and streamer is None and not wraps
        for state in self.states(workspace, STEPS_BETWEEN_LOOKS if runs_ahead else 1):
            (tokens, has_ended), steps = self._sampler.accept(state), steps + 1
            try:
                if streamer is not None:
                    streamer.put(torch.tensor(tokens))
            except BaseException:  # That is how a stream is cancelled, and the chat may go on from here.
                self._store(steps)
                raise
            if has_ended:
                break
        if not has_ended and self.count < prompts.wanted:
            raise ValueError(f"the cache is full: {self._positions_limit()} are used up, and a sequence has not ended")
        self._store(steps)  # The stream's reader may use the cache as soon as the stream ends.
        if streamer is not None:
            streamer.end()
        result = self._sampler.finish()
        if not self._request.config.return_dict_in_generate:
            return result["sequences"]
        return GenerateDecoderOnlyOutput(**result, **{cache_name(self.model): self._cache})

    def begin(self) -> Tensor:
        (tokens, padding, cached, *_), request = self._prompts, self._request
        self._cut(self._longest + _FIRST_STEPS)
        if tokens is not None and not cached and not request.config.prefill_chunk_size:
            return self.run_prefill((tokens, padding))
        # The stock prefill continues the cache, which is then copied into ours.
        logits = compat.stock_prefill(self.model, request.input_ids, request.config, dict(request.inputs)).logits
        positions = self._positions(0)
        for slots, layer in zip(self._slots, self._cache.layers, strict=True):
            slots.load(layer.keys, layer.values, positions)
        if not self._returns_cache:
            self._cache.layers.clear()
        return self.choose((logits[:, -1], positions[:, -1] + 1), None)

    def prefill(self, *prompts: Packed) -> Results:
        (packed,), batch = prompts, len(self._prompts.padding)
        cache, last = StaticCache(self._slots, packed.positions[None], packed), packed.cu_seqlens[1 : batch + 1] - 1
        return run_decoder(self.model, cache, packed.ids[None], self._rotary, last)[0], cache.lengths[:batch]

    def step(self, state: Tensor) -> Results:
        cache = StaticCache(self._slots, state[1, :, None])
        return run_decoder(self.model, cache, state[0, :, None], self._rotary)[:, 0], cache.lengths

    def choose(self, results: Results, draw: Tensor | None) -> Tensor:
        return self._sampler.choose(results)

    def can_capture(self) -> bool:
        return not why_not_replayed(self.model)

    def before_step(self, index: int) -> None:
        if self._longest + index > self._capacity:
            kept = [x.clone() for slots in self._slots for x in (slots.keys, slots.values)]
            self._cut(2 * self._capacity)
            for old, new in zip(kept, (x for slots in self._slots for x in (slots.keys, slots.values)), strict=True):
                new[:, :, : old.shape[2]] = old

    def _cut(self, positions: int) -> None:
        """Make room for so many positions, or for all that the call can need."""
        batch, windows, tables = len(self._prompts.padding), self._prompts.windows, self._probe.tables
        capacity = self._capacity = bucket(min(positions, self._longest + self.count - 1), batch, for_graph=True)[0]
        parts: list[Part] = [
            ((batch, heads, min(window or capacity, capacity), dim), dtype)
            for window, pair in zip(windows, self._probe.heads, strict=True)
            for (heads, dim), dtype in pair
        ]
        parts += [((2, capacity, table.width), table.dtype) for table in tables.values()]
        self._slots, self._tables = list[Slots](), dict[Any, Tensor]()  # They would keep an outgrown buffer.
        tensors = iter(self.workspace.cut(tuple(parts), self.device))
        self._slots = [Slots(next(tensors), next(tensors), window) for window in windows]
        self._tables = dict(zip(tables, tensors, strict=True))
        for options, table in tables.items():
            table.fill(self._tables[options], self._longest + self.count - 2, options)

    def _rotary(self, module: Any, x: Tensor, positions: Tensor, *options: Any) -> Any:
        table = self._tables.get(options)
        return module(x, positions, *options) if table is None else table[:, positions].unbind()

    def _positions(self, new: int) -> Tensor:
        """[batch, columns] for the prompts and so many new tokens, with -1 at padding."""
        real = np.pad(~self._prompts.padding, ((0, 0), (0, new)), constant_values=True)
        return torch.from_numpy(np.where(real, real.cumsum(1) - 1, -1)).to(self.device, non_blocking=True)

    def _store(self, steps: int) -> None:
        """Give the caller's cache the columns that it lacks. As in stock, the last token chosen has none."""
        if not self._returns_cache:
            return
        positions = self._positions(steps - 1)[:, self._cache.get_seq_length() :]
        for layer, slots in enumerate(self._slots if positions.numel() else ()):
            self._cache.update(*slots.read(positions), layer)
        if self.device.type == "cuda":  # The workspace's next borrower may write to it from another stream.
            torch.cuda.current_stream(self.device).synchronize()

    def _check_prompts(self) -> int:
        """Raise for ids or lengths that would read past a table on the GPU. Returns the most tokens that can follow."""
        embedding, (tokens, *_) = self.model.get_input_embeddings(), self._prompts
        words = len(embedding.weight)
        if tokens is not None and tokens.size and not (tokens.min() >= 0 and tokens.max() < words):
            raise ValueError(f"input_ids must be from 0 to {words - 1}, got {tokens.min()} to {tokens.max()}")
        tables = (x for x in self.model.base_model.modules() if isinstance(x, nn.Embedding))
        if self._probe.tables or all(table.weight is embedding.weight for table in tables):
            return self._prompts.wanted
        if (room := self.model.config.max_position_embeddings - self._longest + 1) < 1:
            raise ValueError(f"a prompt of {self._longest} tokens is longer than {self._positions_limit()}")
        return room

    def _positions_limit(self) -> str:
        return f"the model's {self.model.config.max_position_embeddings} learned positions"
