"""What every kernel is given: addresses, numbers that are fixed for a plan, and its structure."""

from typing import Any, NamedTuple


class Sources(NamedTuple):
    """The arrays that are read, or with `Strides` for fields, their strides. None is absent."""

    q: Any
    k: Any
    v: Any
    mask: Any
    bias: Any
    sinks: Any
    alibi_slopes: Any
    seed: Any
    k_scale: Any
    v_scale: Any
    block_table: Any
    sequences: Any  # a row of int64 for each `Sequence`; None where all are `Params.sequence`
    extents: Any = None  # the mask's, from `mask_extents`


class Outputs(NamedTuple):
    """What a forward pass writes, each contiguous. All but `out` are float32."""

    out: Any
    lse: Any = None
    row_max: Any = None  # this and `row_sum` include the sink
    row_sum: Any = None
    unrounded: Any = None  # `out` before its rounding


class Gradients(NamedTuple):
    """A gradient for each input of the same name; None where none is wanted."""

    q: Any = None
    k: Any = None
    v: Any = None
    bias: Any = None
    sinks: Any = None
    alibi_slopes: Any = None


class Indices(NamedTuple):
    """Where the sequences lie. Each is None or an integer array on the device."""

    q_offset: Any = None
    k_offset: Any = None
    q_start: Any = None
    q_stop: Any = None
    k_start: Any = None
    k_stop: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    cache_lens: Any = None
    block_table: Any = None


class Sequence(NamedTuple):
    """A row of `problem.sequences.Sequences`, and whether the CPU would have refused it."""

    q_first: Any
    k_first: Any
    q_len: Any
    k_len: Any
    appended: Any
    q_offset: Any
    k_offset: Any
    lower: Any
    upper: Any
    q_start: Any
    q_stop: Any
    k_start: Any
    k_stop: Any
    bad: Any


class Params(NamedTuple):
    """The numbers of a problem. No kernel is compiled for their values."""

    strides: Sources
    q_rows: Any  # the strides, in rows, of a contiguous result with a row for each query
    k_rows: Any  # and for each key
    sequence: Sequence
    batch: tuple[int, ...]
    sequences: int  # A packed table has one more, for the rows past the last offset.
    heads: int
    group: int
    page_size: int
    scale: float
    softcap: float
    threshold: Any  # of dropout
    kept_gain: float  # 1 / (1 - dropout)


class Grid(NamedTuple):
    """How the first axis of a launch divides into lanes (a head of a sequence) and tiles."""

    heads: int
    batch_heads: int
    tiles: int
    by_head: int  # 1 if the lanes of one head follow each other, since they share a bias
    l2_group: int  # lanes that run together, few enough for what they stream to stay in L2


class Writes(NamedTuple):
    """Which of the `Outputs` to store, as 0 or 1, so that one kernel serves any choice."""

    out: int
    lse: int
    row_max: int
    row_sum: int
    unrounded: int


class Config(NamedTuple):
    """What a kernel is compiled for, besides the dtypes and which arrays are present."""

    head_size: int
    value_size: int
    slab: int  # where heads are too wide to hold, the columns that a program owns; else 0
    precision: str  # of a product of float32
    fast: bool  # the path
    fused: bool  # whether an exponent is one multiply-add, which a huge bias would overflow
    deferred: bool  # whether that multiply-add also applies the scale
    softcap: bool
    approximate_tanh: bool  # whether tanh is the chip's own, which has the precision of float16
    packed: bool
    paged: bool
    page_size: int  # if a small power of two, by which a division is a shift; else 0
    native_float8: bool
    queries: int = 0  # in a tile
    keys: int = 0
    stages: int = 1
    in_registers: bool = False  # whether the tiles that stay for a job move to registers

    def safe(self) -> "Config":
        return self._replace(fast=False, fused=False, deferred=False)
