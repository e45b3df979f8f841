"""One graph of a call without gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fusedformer.kernels.runtime.compat import tree_flatten, tree_unflatten

from .capture import CaptureError, Pool, capture


class Checked(NamedTuple):
    """A function's result, with a tensor that the check compares too: a token says less than its logits."""

    result: Any
    evidence: Tensor


@dataclass(frozen=True)
class InferenceGraph:
    pool: Pool
    inputs: list[Tensor]
    replay: Callable[[], None]
    outputs: Sequence[Tensor]
    structure: Any  # of the result, whose leaves are the outputs

    @staticmethod
    def of(pool: Pool, function: Callable[..., Any], inputs: list[Tensor], dependent: bool) -> "InferenceGraph | None":
        structures = []

        def call() -> list[Tensor]:
            result = function(*inputs)
            result, *evidence = result if type(result) is Checked else (result,)
            outputs, structure = tree_flatten(result)
            if other := [type(x).__name__ for x in outputs if not isinstance(x, Tensor)]:
                raise CaptureError(f"it returns a {other[0]}")
            structures.append(structure)
            return [*outputs, *evidence]

        if (recordings := capture(pool, [call], dependent)) is None:
            return None
        ((replay, outputs),), structure = recordings, structures[-1]
        return InferenceGraph(pool, inputs, replay, outputs[: structure.num_leaves], structure)

    def __call__(self, *inputs: Tensor) -> Any:
        self.pool.take_turn()
        for buffer, x in zip(self.inputs, inputs, strict=True):
            buffer.copy_(x)
        self.replay()
        return tree_unflatten([x.clone() for x in self.outputs], self.structure)
