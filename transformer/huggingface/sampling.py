"""Chooses tokens and stops sequences exactly as the stock loop does, with the user's processors and criteria."""

from collections import deque
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StopStringCriteria

from fusedformer.generation.loop import STEPS_BETWEEN_LOOKS, Results
from fusedformer.graphs.capture import CAPTURING, rng_state, set_rng_state
from fusedformer.huggingface.compat import pad_token_of

# These keep no state and call no code of the user's, so they may also run on steps that are then discarded.
_PROCESSORS = """MinLength MinNewTokensLength RepetitionPenalty NoRepeatNGram NoBadWords SequenceBias SuppressTokens
SuppressTokensAtBegin ForcedBOSToken ForcedEOSToken InfNanRemove"""
_WARPERS = "Temperature TopK TopP MinP Typical Epsilon Eta"
_STATELESS = {
    *(getattr(transformers, f"{name}LogitsProcessor") for name in _PROCESSORS.split()),
    *(getattr(transformers, f"{name}LogitsWarper") for name in _WARPERS.split()),
    *(transformers.LogitNormalization, EosTokenCriteria, MaxLengthCriteria, StopStringCriteria),
}


class Greedy:
    """The likeliest token, chosen inside the graph. The host finds the sequences that have ended, and pads them."""

    choice, may_run_ahead = "greedy", True

    def __init__(self, input_ids: Tensor, criteria: Any, config: Any) -> None:
        self._input_ids, self._steps, self._ended = input_ids, list[np.ndarray](), np.zeros(len(input_ids), bool)
        stops = [each.eos_token_id.flatten() for each in criteria if type(each) is EosTokenCriteria]
        self._stops = np.array([token for tokens in stops for token in tokens.tolist()])
        self._pad = int(pad_token_of(config)) if stops else 0

    @staticmethod
    def serves(processors: Any, criteria: Any, config: Any) -> bool:
        is_simple = all(type(each) in (EosTokenCriteria, MaxLengthCriteria) for each in criteria)
        return is_simple and not processors and not config.do_sample

    def choose(self, results: Results) -> Tensor:
        return torch.stack([results[0].argmax(-1), *results[1:]])

    def accept(self, state: np.ndarray) -> tuple[np.ndarray, bool]:
        """A step's tokens, and whether all sequences have ended."""
        self._steps.append(tokens := np.where(self._ended, self._pad, state[0]))
        self._ended |= (tokens[:, None] == self._stops).any(1)
        return tokens, bool(self._ended.all())

    def finish(self) -> dict[str, Any]:
        new = torch.from_numpy(np.stack(self._steps, 1)).to(self._input_ids.device)
        return {"sequences": torch.cat([self._input_ids, new], 1)}


class Sampler:
    """Any other choice, by eager operators on the device. A state's last row is 1 for the sequences that go on."""

    choice = None

    def __init__(self, input_ids: Tensor, processors: Any, criteria: Any, config: Any) -> None:
        self._ids, self._processors, self._criteria, self._samples = input_ids, processors, criteria, config.do_sample
        pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self._pad = pad_token_of(config).to(input_ids.device) if pads else None
        self._goes_on = torch.ones(len(input_ids), dtype=torch.long, device=input_ids.device)
        wanted = {"scores": config.output_scores, "logits": config.output_logits}
        self._kept: dict[str, Any] = {name: () for name in wanted if wanted[name] and config.return_dict_in_generate}
        self._draws: deque[tuple[Tensor, Tensor]] = deque(maxlen=STEPS_BETWEEN_LOOKS)  # the generator round each draw
        self._ahead = 0  # steps that were chosen, but not accepted
        self.may_run_ahead = all(type(each) in _STATELESS for each in (*processors, *criteria))

    def choose(self, results: Results) -> Tensor:
        device = self._ids.device
        logits = results[0].to(device, torch.float32)
        scores = self._processors(self._ids, logits)
        self._kept = {name: (*kept, scores if name == "scores" else logits) for name, kept in self._kept.items()}
        if self._samples:
            with CAPTURING:
                before, tokens = rng_state(device), torch.multinomial(scores.softmax(-1), 1)[:, 0]
                self._draws.append((before, rng_state(device)))
        else:
            tokens = scores.argmax(-1)
        if self._pad is not None:
            tokens = torch.where(self._goes_on == 1, tokens, self._pad)
        self._ids, self._ahead = torch.cat([self._ids, tokens[:, None]], 1), self._ahead + 1
        self._goes_on = self._goes_on & ~self._criteria(self._ids, self._kept.get("scores"))
        return torch.stack([tokens.to(results[1].device), *results[1:], self._goes_on.to(results[1].device)])

    def accept(self, state: np.ndarray) -> tuple[np.ndarray, bool]:
        self._ahead -= 1
        return state[0], not state[-1].any()

    def finish(self) -> dict[str, Any]:
        """Return the outputs, without the steps that ran after every sequence had ended."""
        end = -self._ahead or None
        if end and self._samples:
            self._undo_draws(list(self._draws)[end:])
        return {"sequences": self._ids[:, :end].contiguous(), **{name: x[:end] for name, x in self._kept.items()}}

    def _undo_draws(self, draws: list[tuple[Tensor, Tensor]]) -> None:
        """The next call then samples as it would after the stock loop, unless another thread has drawn since."""
        with CAPTURING:
            following = [*(before for before, _ in draws[1:]), rng_state(self._ids.device)]
            if all(torch.equal(after, then) for (_, after), then in zip(draws, following, strict=True)):
                set_rng_state(self._ids.device, draws[0][0])
