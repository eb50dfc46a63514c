"""What the kernels are given: arrays, run-time numbers, and compile-time constants."""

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
    captured: Any = None  # a `Captured`, where the call has rules
    lists: Any = None  # a `Lists`, where the call has `key_indices`
    uses: Any = None  # their `Uses`, for the gradients of the keys


class Lists(NamedTuple):
    """`key_indices`, with each list sorted and contiguous, and -1 for a repeat."""

    entries: Any  # int32; one that lies past the keys is lowered to `blocks`
    strides: Any  # a head here is `heads` query heads
    length: int
    block: int  # `key_block`
    blocks: int
    heads: int  # that share a list


class Uses(NamedTuple):
    """All the entries of a KV head's lists together, sorted."""

    entries: Any
    places: Any  # where each one stood in (the KV head's lists for a query, queries, entries)
    starts: Any  # for each entry from 0 to `Lists.blocks`, where its uses start in the other two
    strides: Any  # of `starts`


class Strided(NamedTuple):
    """An array that a rule reads. One with no axes is given one of length 1."""

    address: Any
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


class Captured(NamedTuple):
    """What `mask_mod` and `score_mod` captured. None stands for an empty tuple."""

    arrays: tuple[Strided, ...] | None  # followed by the tables that bound their entries
    numbers: tuple[int | float, ...] | None


class Outputs(NamedTuple):
    """What a forward pass writes, each contiguous. All but `out` are float32."""

    out: Any
    lse: Any = None
    row_max: Any = None  # this and `row_sum` include the sink
    row_sum: Any = None
    unrounded: Any = None  # `out` before its rounding
    max: Any = None  # the largest score, without the sink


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
    broadcast_dropout: int | None  # None if it is off, so that the kernel is compiled without it


class Context(NamedTuple):
    """What every step of a kernel may read."""

    sources: Sources
    params: Params


class Grid(NamedTuple):
    """How the first axis of a launch divides into the heads of the batch, and their tiles."""

    heads: int  # of one sequence
    batch_heads: int  # of all sequences together, where a pack counts as one
    tiles: int  # of one head
    by_head: int  # 1 if the sequences of one head follow each other, since they share a bias
    l2_group: int  # heads that run together, few enough for what they stream to stay in L2


class Writes(NamedTuple):
    """Which of the `Outputs` to store, as 0 or 1, so that one kernel serves any choice."""

    out: int
    lse: int
    row_max: int
    row_sum: int
    unrounded: int


class RuleFunctions(NamedTuple):
    """A call's rules as Triton functions, from `gpu.rules`. Each is None where it is not needed."""

    mask_mod: Any = None  # (allowed, failed) for each pair
    score_mod: Any = None  # (score, failed)
    score_gradient: Any = None  # the gradient of the score that `score_mod` was given
    array_gradients: Any = None  # for each read in turn, its element and that element's gradient
    tile_test: Any = None  # (some, every); see `rules.bounds`
    mask_by_head: bool = False  # whether `mask_mod` looks at the head


class Config(NamedTuple):
    """What a kernel is compiled for, besides the dtypes and which arrays are present."""

    head_size: int
    value_size: int
    slab: int  # where heads are too wide to hold, the columns that a program owns; else 0
    precision: str  # of a product of float32
    fast: bool  # whether this is the fast path
    fused: bool  # whether an exponent is one multiply-add, which a huge bias would overflow
    deferred: bool  # whether that multiply-add also applies the scale
    softcap: bool
    approximate_tanh: bool  # whether tanh is the chip's own, which has the precision of float16
    packed: bool
    paged: bool
    page_size: int  # if a small power of two, by which a division is a shift; else 0
    native_float8: bool
    rules: RuleFunctions
    masked: bool  # whether a mask, a bias or a rule may hide pairs within the band
    queries: int = 0  # in a tile
    keys: int = 0
    stages: int = 1
    in_registers: bool = False  # whether the tiles that stay for a job move to registers
    sums_rows: bool = False  # whether the bias's gradient is summed over the queries
    sums_columns: bool = False  # and over the keys
    fallback: Any = None  # the config of the safe path

    def safe(self) -> "Config":
        return self._replace(fast=False, fused=False, deferred=False)
