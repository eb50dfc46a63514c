"""The attention calls to be timed, described as data, and the useful work in them."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tilewise.cli.bench.arrays import Put
from tilewise.cli.bench.rules import NAMED_RULES, Rule, document_lengths

Layout = Literal["bhsd", "bshd", "fused", "packed", "cache", "paged"]
Indices = NDArray[np.int64]
Lengths = tuple[int, ...]  # the keys of each sequence

ITEM_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}
BACKWARD_COST = 3.5  # seven matrix products, against the forward pass's two
# The tangent of a product is two more products. A penalty differentiates both passes.
DERIVATIVE_COSTS = {"jvp": 3.0, "penalty": 3 * BACKWARD_COST}


@dataclass(frozen=True)
class Workload:
    """The shapes and options of a call.

    `fused` is bshd views of one QKV array, `packed` goes to `varlen_attention`, and `cache`
    and `paged` go to `cached_attention`.

    >>> Workload("small", 1, (1, 1), 4, 8, causal=True).flops  # 10 pairs at 2 * (8 + 8)
    320.0
    """

    name: str
    batch: int
    heads: tuple[int, int]  # query, KV
    keys: int
    dim: int
    queries: int | None = None  # default: as many as keys
    dim_v: int | None = None  # default: dim
    shortest: int | None = None  # key lengths spread log-uniformly from here to `keys`
    lengths: Lengths = ()  # or, with `shortest`, are exactly these
    schedule: tuple[Lengths, ...] = ()  # each call's lengths, if no call may repeat another's
    layout: Layout = "bhsd"
    transposed: bool = False  # each head of the keys and values is stored as (size, length)
    latent: bool = False  # the values are a view of the keys' first columns (MLA)
    causal: bool = False
    window: int | None = None  # keys on each side, the query's own included
    mask: Literal["keys", "documents"] | None = None  # passed as a boolean array
    rule: str | None = None  # one of `NAMED_RULES`, passed as `mask_mod` and `score_mod`
    listed: int = 0  # the keys that each query lists in `key_indices`, all before the first query
    key_block: int = 0  # of those lists; 0 is single keys
    bias: bool = False  # shared by the batch
    sinks: bool = False
    alibi: bool = False
    softcap: float | None = None
    dropout: float = 0.0
    lse: bool = False
    quantised: Literal["int8", "float8_e4m3fn"] | None = None  # with a scale for each token
    train: bool = False  # forward and backward
    # The output and its tangent, or the gradient of a gradient's squared norm.
    derivative: Literal["jvp", "penalty"] | None = None
    layers: int = 0  # if any, a call is one step of a decoding loop over this many layers
    append: Literal["arrays", "KVCache"] | None = None  # where that loop stores each new token
    layer_scales: bool = False  # each layer has a scale of its own, as GPT-2 can
    cold: bool = False  # keys and values must come from memory, not from a cache level
    tiny: bool = False  # measures the cost of a call, not a rate
    dtype: str = "float32"
    via: str = "numpy"  # the entry point: a kind of array, or a drop-in
    threads: int = 1

    @property
    def suite(self) -> str:
        if self.derivative:
            return "derivatives"
        if self.listed:
            return "selected"
        return "rules" if self.rule else "changing" if self.schedule else "fixed"

    @property
    def cached(self) -> bool:
        return self.layout in ("cache", "paged")

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.heads[0] // self.heads[1]

    @property
    def rows(self) -> int:
        """Queries in the longest sequence."""
        return self.queries or self.keys

    @property
    def value_dim(self) -> int:
        return self.dim_v or self.dim

    @property
    def scales(self) -> list[float | None]:
        """The scale of each layer. None is the default scale."""
        layers = range(self.layers or 1)
        return [self.dim**-0.5 / (layer + 1) if self.layer_scales else None for layer in layers]

    def mods(self, put: Put = np.asarray) -> Rule:
        """The workload's `mask_mod` and `score_mod`, which capture arrays of `put`'s kind."""
        return NAMED_RULES[self.rule](self.keys, self.heads[0], put) if self.rule else Rule()

    def call(self, n: int) -> "Workload":
        """Call `n` of the schedule. Without a schedule, all calls are the same."""
        if not self.schedule:
            return self
        lengths = self.schedule[n]
        ragged = lengths if self.shortest else ()
        return replace(self, batch=len(lengths), keys=max(lengths), lengths=ragged, schedule=())

    def growing(self, calls: int) -> "Workload":
        """A schedule in which each call has one more key in every sequence than the one before.

        >>> Workload("loop", 2, (1, 1), 9, 8, shortest=4).growing(3).schedule
        ((9, 4), (10, 5), (11, 6))
        """
        schedule = tuple(tuple((self.k_lens + n).tolist()) for n in range(calls))
        return replace(self, keys=self.keys + calls - 1, schedule=schedule)

    def shuffled(self, calls: int) -> "Workload":
        """A schedule of different random batches, each of up to `batch` sequences.

        Their lengths lie from `shortest` to `keys`. Those of one batch are equal, unless it is
        packed or has a mask.
        """
        rng, ragged = np.random.default_rng(0), self.layout == "packed" or self.mask
        drawn: dict[Lengths, None] = {}
        while len(drawn) < calls:
            batch = int(rng.integers(self.batch)) + 1
            lengths = rng.integers(self.shortest or 1, self.keys + 1, batch if ragged else 1)
            drawn[tuple(np.broadcast_to(lengths, batch).tolist())] = None
        return replace(self, shortest=self.shortest if ragged else None, schedule=tuple(drawn))

    @cached_property
    def k_lens(self) -> Indices:
        if self.shortest and self.lengths:
            return np.array(self.lengths, np.int64)
        lengths = np.geomspace(self.keys, self.shortest or self.keys, self.batch)
        return np.random.default_rng(0).permutation(lengths.round().astype(np.int64))

    @cached_property
    def q_lens(self) -> Indices:
        return self.k_lens if self.layout == "packed" else np.full(self.batch, self.rows)

    @cached_property
    def cu_seqlens(self) -> NDArray[np.int32]:
        return np.cumsum([0, *self.k_lens], dtype=np.int32)

    def positions(self, sequence: int) -> Indices:
        """Each query's position. A shorter sequence has earlier ones, but padding moves none."""
        end = self.k_lens[sequence] if self.cached or self.layout == "packed" else self.keys
        return np.arange(end - self.q_lens[sequence], end, dtype=np.int64)

    def spans(self, sequence: int) -> tuple[Indices, Indices]:
        """For each query, its first visible key and one past its last."""
        p = self.positions(sequence)
        reach = self.window or self.keys + self.rows
        first, stop = p - reach + 1, p + (1 if self.causal else reach)
        if self.mask == "documents":
            lengths = document_lengths(self.keys)
            first, stop = (
                np.maximum(first, np.repeat(lengths.cumsum() - lengths, lengths)[p]),
                p + 1,
            )
        length = self.k_lens[sequence]
        return first.clip(0, length), stop.clip(0, length)

    def visible(self, sequence: int) -> NDArray[np.bool_]:
        """(queries, keys): who sees whom."""
        first, stop = self.spans(sequence)
        keys = np.arange(self.keys)
        visible = (first[:, None] <= keys) & (keys < stop[:, None])
        if mask_mod := self.mods().mask_mod:  # no named rule's mask depends on the head
            visible &= mask_mod(sequence, 0, self.positions(sequence)[:, None], keys)
        return visible

    @cached_property
    def flops(self) -> float:
        """Useful operations: those of the visible pairs."""
        pairs = sum(int((stop - first).sum()) for first, stop in map(self.spans, range(self.batch)))
        if self.rule:
            pairs = self.batch * int(np.count_nonzero(self.visible(0)))
        if self.listed:
            pairs = self.batch * self.rows * self.listed
        forward = 2.0 * (self.dim + self.value_dim) * self.heads[0] * pairs
        if self.derivative:
            return forward * DERIVATIVE_COSTS[self.derivative]
        return forward * BACKWARD_COST if self.train else forward

    @cached_property
    def bytes_read(self) -> int:
        """One read of the queries, the bias, and the keys and values that some query sees."""
        item, width = ITEM_BYTES[self.dtype], self.dim + (0 if self.latent else self.value_dim)
        seen = sum(int(stop[-1] - first[0]) for first, stop in map(self.spans, range(self.batch)))
        if self.listed:
            seen = min(seen, self.batch * self.rows * self.listed)
        token = width + 2 * 4 if self.quantised else width * item  # two float32 scales
        by_head = int(self.q_lens.sum()) * self.dim + self.bias * self.rows * self.keys
        return seen * self.heads[1] * token + by_head * self.heads[0] * item

    def eased(self, layout: Layout | None = None) -> "Workload":
        """What a peer is asked for: no option that it lacks or is slow at, and a plain cache."""
        layout = layout or ("cache" if self.cached else self.layout)
        return replace(self, sinks=False, softcap=None, lse=False, quantised=None, layout=layout)

    def documents_packed(self) -> "Workload":
        """The same attention as a mask of documents, with each document as a packed sequence."""

        def pieces(keys: int) -> Lengths:
            return (
                tuple(length for length in document_lengths(keys).tolist() if length) * self.batch
            )

        lengths = pieces(self.keys)
        packed = replace(self, layout="packed", mask=None, causal=True, queries=None, shortest=1)
        schedule = tuple(pieces(max(call)) for call in self.schedule)
        return replace(
            packed, batch=len(lengths), keys=max(lengths), lengths=lengths, schedule=schedule
        )

    def settings(self) -> dict[str, object]:
        """The fields that define the calls: all but the name and the options that are off."""
        values = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        values["calls"] = len(values.pop("schedule"))
        return {name: value for name, value in values.items() if value}
