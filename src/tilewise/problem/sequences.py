"""Dense, packed and cached inputs as one list of sequences, and the errors for bad indices.

The kernels resolve and check the sequences in their own code, by the rules in `visibility`. This
form serves the composite back end and a GPU call's indices on the host, and it words every error.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.problem import visibility
from tilewise.problem.call import PER_SEQUENCE, Arrays
from tilewise.problem.shapes import Problem

Integers = NDArray[np.int64]


class Sequences(NamedTuple):
    """Each field has an entry for each sequence, in the order of the flattened batch."""

    q_first: Any  # its first row in a packed array, else 0
    k_first: Any
    q_len: Any
    k_len: Any  # in a cache, after the append
    appended: Any
    q_offset: Any
    k_offset: Any
    lower: Any  # see `visibility.band`
    upper: Any
    # The queries that see some key, and the keys that some query sees, masks aside.
    q_start: Any
    q_stop: Any
    k_start: Any
    k_stop: Any

    def new_keys(self) -> tuple[Integers, Integers]:
        """For each appended token in turn: its sequence, and the key that it becomes there."""
        sequence, rank = enumerate_runs(self.appended)
        return sequence, (self.k_len - self.appended)[sequence] + rank


def resolve_sequences(
    problem: Problem, indices: Arrays, reach: tuple[int, int], each: Callable[[Any], Any], xp: Any
) -> Sequences:
    """The sequences, in the integer arrays of the namespace `xp`, which `indices` also holds.

    `each` makes such an array of a number. `reach` is the window's (left, right).
    """
    zeros = q_first = k_first = appended = each(0)
    q_len, k_len = each(problem.q_len), each(problem.k_len)
    if problem.packed:
        offsets = indices["cu_seqlens_q"]
        q_first, q_len = offsets[:-1], offsets[1:] - offsets[:-1]
    if problem.options.kind == "packed":
        offsets = indices["cu_seqlens_k" if "cu_seqlens_k" in indices else "cu_seqlens_q"]
        k_first, k_len = offsets[:-1], offsets[1:] - offsets[:-1]
    if problem.options.kind == "cached":
        if "k_new" in problem.specs:
            appended = q_len if problem.packed else each(problem.new_len)
        k_len = indices.get("cache_lens", zeros) + appended

    q_offset, k_offset = indices.get("q_offset", k_len - q_len), indices.get("k_offset", zeros)
    extremes = xp.minimum, xp.maximum
    band = visibility.band(q_offset - k_offset, *reach, q_len, k_len, *extremes)
    queries, keys = (
        (xp.maximum(indices.get(start, zeros), zeros), xp.minimum(indices.get(stop, rows), rows))
        for start, stop, rows in (("q_start", "q_stop", q_len), ("k_start", "k_stop", k_len))
    )
    live = visibility.live_ranges(*band, queries, keys, *extremes, xp.where)
    return Sequences(q_first, k_first, q_len, k_len, appended, q_offset, k_offset, *band, *live)


def check_sequences(problem: Problem, indices: Arrays) -> Sequences:
    """Check the contents of `indices`: ints and int64 arrays whose shapes `problem` has passed."""
    options, count = problem.options, math.prod(problem.batch)

    def each(value: Any) -> Integers:
        column = np.empty(problem.batch, np.int64)
        column[...] = value
        return column.reshape(count)

    if problem.packed:
        check_offsets("cu_seqlens_q", indices["cu_seqlens_q"], "q", problem.q_len)
    if options.kind == "packed":
        name = "cu_seqlens_k" if "cu_seqlens_k" in indices else "cu_seqlens_q"
        check_offsets(name, indices[name], "k", problem.k_len)
    indices = {name: each(x) if name in PER_SEQUENCE else x for name, x in indices.items()}
    sequences = resolve_sequences(problem, indices, (options.left, options.right), each, np)
    if options.kind == "cached":
        _check_cache_lengths(
            sequences.k_len - sequences.appended, sequences.appended, problem.k_len
        )
    if "q_offset" not in indices and sequences.k_offset.any():
        raise ValueError("k_offset needs q_offset, without which it would change nothing")
    if options.equal_lengths and (differ := sequences.q_len != sequences.k_len).any():
        check_equal_lengths(sequences.q_len[differ][0], sequences.k_len[differ][0])
    return sequences


def check_equal_lengths(q_len: int, k_len: int) -> None:
    """See `Options.equal_lengths`."""
    if q_len != k_len:
        raise ValueError(
            f"with {q_len} queries and {k_len} keys, it is unclear which positions mask_mod and "
            "score_mod should see; pass causal=True to end the queries at the last key, or "
            "q_offset=0 to count both from 0, as FlexAttention does"
        )


def check_pages(problem: Problem, sequences: Sequences, block_table: Integers) -> None:
    """Check the entries that will be read or written. The others may hold anything."""
    size, pages = problem.page_size, problem.specs["k"].shape[0]
    assert size is not None
    bad = block_table.view(np.uint64) >= pages
    if bad.any():
        starts = np.arange(block_table.shape[1]) * size

        def touched(first: Integers, last: Integers) -> Any:
            first, last = first[:, None], last[:, None]
            return (first < last) & (starts < last) & (starts + size > first)

        read = touched(sequences.k_start, sequences.k_stop)
        bad &= read | touched(sequences.k_len - sequences.appended, sequences.k_len)
        if bad.any():
            row, column = np.argwhere(bad)[0]
            raise ValueError(
                f"block_table[{row}, {column}] is {block_table[row, column]}, "
                f"but the cache has the pages 0 to {pages - 1}"
            )
    if "k_new" in problem.specs and problem.options.check_slots:
        sequence, j = sequences.new_keys()
        entry, row = np.divmod(j, size)
        slots = block_table[sequence, entry] * size + row
        if len(set(slots.tolist())) < len(slots):
            raise ValueError("block_table sends two new tokens to the same slot of a page")


def refuse_nan(problem: Problem, sequences: Sequences, name: str, new: NDArray[Any]) -> None:
    """Check one of `problem.without_nan`. Tokens that are padding may hold anything."""
    found, axes = np.isnan(new), problem.axes[name]
    tokens = found.any(tuple(i - len(axes) for i, role in enumerate(axes) if role != "s")).ravel()
    sequence, j = sequences.new_keys()
    seen = visibility.visible(j, sequences.k_start[sequence], sequences.k_stop[sequence])
    if (tokens[: len(j)] & seen).any():
        raise ValueError(
            f"{name} holds a NaN, which an int8 cache can store only with a scale per token"
        )


def enumerate_runs(counts: Integers) -> tuple[Integers, Integers]:
    """For runs of these lengths laid end to end: each element's run, and its rank in the run."""
    run = np.arange(len(counts)).repeat(counts)
    return run, np.arange(len(run)) - (counts.cumsum() - counts)[run]


def check_offsets(name: str, offsets: Integers, array: str, rows: int) -> None:
    """Check the offsets that pack sequences into the `rows` of `array`."""
    lengths = offsets[1:] - offsets[:-1]
    if offsets[0] != 0:
        raise ValueError(f"{name} must start at 0, got {offsets[0]}")
    if (lengths < 0).any():
        i = (lengths < 0).argmax()
        raise ValueError(
            f"{name} must not decrease, since it holds running totals of the lengths; "
            f"got {offsets[i]} and then {offsets[i + 1]}"
        )
    if offsets[-1] > rows:
        raise ValueError(f"{name} ends at {offsets[-1]}, but {array} has {rows} rows")


def _check_cache_lengths(stored: Integers, appended: Integers, capacity: int) -> None:
    bad = (stored < 0) | (stored + appended > capacity)
    if bad.any():
        i = bad.argmax()
        raise ValueError(
            f"cache_lens must be 0 or more and, with the new tokens, fit the capacity {capacity}; "
            f"sequence {i} has {stored[i]} and appends {appended[i]}"
        )
