"""One attention call in checked, canonical form: what the kernels and the PyTorch path both start from."""

from typing import Any, NamedTuple

from torch import Tensor

from fusedformer.kernels.common.dropout import Dropout

MAX_LENGTH = 2**27  # positions and window bounds then add up within int32
MAX_HEAD_DIM = 256
MAX_BIAS_ROW = 2**24  # offsets inside one tile of a bias are 32-bit
MAX_SPLITS = 128
PLAN_TILE = 64  # a kernel's tile lies within one of these


class Intervals(NamedTuple):
    """The part of a mask that gives each query one interval of keys."""

    left: int | None
    right: int | None  # 0 when causal
    offset: int | None  # the first query's position; with `offsets` also None, it lines up with the last key
    offsets: Tensor | None  # [batch]
    key_lengths: Tensor | None  # [batch]
    cu_queries: Tensor | None  # [documents + 1]
    cu_keys: Tensor | None

    def is_everything(self) -> bool:
        return self.left is None and self.right is None and self.key_lengths is None and self.cu_queries is None

    def vectors(self) -> tuple[Tensor | None, ...]:
        return self.offsets, self.key_lengths, self.cu_queries, self.cu_keys

    def check_positions(self, queries: int, keys: int, user: str) -> None:
        if self.key_lengths is not None and self.offset is None and self.offsets is None and queries != keys:
            raise ValueError(
                f"q_offset is required for {user} with key_lengths, {queries} queries and {keys} keys: "
                "the default would be wrong for a part-filled cache. For decoding it is key_lengths - queries"
            )


EVERYTHING = Intervals(None, None, None, None, None, None, None)


class Tiles(NamedTuple):
    """A mask tensor's live tiles; `block_mask.py` gives the layouts. All None without a plan."""

    by_query: Tensor | None
    by_key: Tensor | None
    hidden_bits: Tensor | None  # None where partial tiles read an additive mask, or run a mask function


NO_TILES = Tiles(None, None, None)


# A PyTorch operator has a fixed list of at most 64 arguments, so a mask function has this many slots.
Tables = NamedTuple("Tables", [(f"table{n}", Tensor | None) for n in range(10)])  # type: ignore[misc]
Numbers = NamedTuple("Numbers", [(f"number{n}", int) for n in range(12)])  # type: ignore[misc]


class Program(NamedTuple):
    """A mask function as a list of scalar steps and their inputs; see `mask_program.py`."""

    text: str  # its steps; empty for no function
    tables: Tables
    numbers: Numbers

    @staticmethod
    def of(text: str, tables: list[Any], numbers: list[int]) -> "Program":
        spare_tables, spare_numbers = len(Tables._fields) - len(tables), len(Numbers._fields) - len(numbers)
        return Program(text, Tables(*tables, *[None] * spare_tables), Numbers(*numbers, *[0] * spare_numbers))

    def used_tables(self) -> list[Tensor]:
        slots: tuple[Tensor | None, ...] = self.tables
        return [table for table in slots if table is not None]


NO_PROGRAM = Program.of("", [], [])


class Problem(NamedTuple):
    q: Tensor  # [batch, heads, L, dim]
    k: Tensor  # [batch, kv heads, S, dim]
    v: Tensor  # [batch, kv heads, S, v dim]
    bias: Tensor | None  # four axes that broadcast to [batch, heads, L, S]
    keep: Tensor | None  # likewise, and bool. The kernels read `tiles` in its place
    sinks: Tensor | None  # [heads]
    slopes: Tensor | None  # [1 or sequences, heads], where a sequence is a batch entry or a document
    intervals: Intervals
    tiles: Tiles
    dropout: Dropout
    scale: float
    softcap: float | None
    tf32: bool
    relative_bias: Tensor | None  # [heads, 2R + 1], by the key's position less the query's, from -R to R
    deterministic: bool = False  # as if `torch.use_deterministic_algorithms` were on
    function: Program = NO_PROGRAM
    # [sequences, pages each]. With it, k and v are [pages, kv heads, page size, dim], and S is the room in one row.
    block_table: Tensor | None = None
    first_slots: Tensor | None = None  # [batch], where each sequence has a single page: the slot of its first key
    splits: int = 0  # of each sequence's keys, with a block table; 0 leaves them to the schedule

    def page_size(self) -> int:
        """The number of keys in a page. It is 0 if each sequence has only one page, or the cache is not paged."""
        return self.k.shape[2] if self.key_count() > self.k.shape[2] else 0

    def key_count(self) -> int:
        """The number of keys that each sequence has room for, which shapes call S."""
        return self.k.shape[2] * (1 if self.block_table is None else self.block_table.shape[1])

    def sizes(self) -> tuple[int, int, int, int]:
        """The shape of the scores: [batch, heads, queries, keys]."""
        return self.q.shape[0], self.q.shape[1], self.q.shape[2], self.key_count()


class Softmax(NamedTuple):
    """What the forward keeps of each row, float32 [batch, heads, L]: p = 2 ** ((score - row_max) * c - log_sum).

    For plain half-precision scores, `row_max` holds the log-sum-exp, row_max + log_sum / c, and `log_sum` is None.
    Otherwise the two stay apart, since a row of huge negative biases would round `log_sum` away.
    """

    row_max: Tensor | None
    log_sum: Tensor | None


class Gradients(NamedTuple):
    """None where no gradient is needed."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    bias: Tensor | None
    relative_bias: Tensor | None
