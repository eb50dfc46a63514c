"""Dense, packed and cached inputs as one list of sequences, from indices held on the host."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.problem import visibility
from tilewise.problem.call import Indices
from tilewise.problem.shapes import Problem

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Sequences:
    """An entry for each sequence, in the order of the flattened batch."""

    q_first: Integers  # its first row in a packed array, else 0
    k_first: Integers
    q_len: Integers
    k_len: Integers  # in a cache, after the append
    appended: Integers
    q_offset: Integers
    k_offset: Integers
    lower: Integers  # see `visibility.band`
    upper: Integers
    # The queries that see some key, and the keys that some query sees, masks aside.
    q_start: Integers
    q_stop: Integers
    k_start: Integers
    k_stop: Integers

    def __len__(self) -> int:
        return len(self.q_len)

    def new_keys(self) -> tuple[Integers, Integers]:
        """For each appended token in turn: its sequence, and the key that it becomes there."""
        sequence, rank = enumerate_runs(self.appended)
        return sequence, (self.k_len - self.appended)[sequence] + rank


def check_sequences(problem: Problem, indices: Indices) -> Sequences:
    """Check the contents of `indices`: ints and NumPy arrays whose shapes `problem` has passed."""
    count = math.prod(problem.batch)

    def each(value: Any, default: Any = 0) -> Integers:
        if value is None and isinstance(default, np.ndarray):
            return default
        column = np.empty(problem.batch, np.int64)
        column[...] = default if value is None else value
        return column.reshape(count)

    q_first = k_first = appended = each(0)
    q_len, k_len = each(problem.q_len), each(problem.k_len)
    if problem.packed:
        q_first, q_len = check_offsets("cu_seqlens_q", indices.cu_seqlens_q, "q", problem.q_len)
    if problem.options.kind == "packed":
        name = "cu_seqlens_q" if indices.cu_seqlens_k is None else "cu_seqlens_k"
        k_first, k_len = check_offsets(name, getattr(indices, name), "k", problem.k_len)
    if problem.options.kind == "cached":
        if "k_new" in problem.specs:
            axes, shape = problem.axes["k_new"], problem.specs["k_new"].shape
            appended = q_len if problem.packed else each(shape[axes.index("s") - len(axes)])
        k_len = _cache_lengths(each(indices.cache_lens), appended, problem.k_len)

    k_offset = each(indices.k_offset)
    if indices.q_offset is None and k_offset.any():
        raise ValueError("k_offset needs q_offset, without which it would change nothing")
    q_offset = each(indices.q_offset, k_len - q_len)
    left, right = problem.options.left, problem.options.right
    bounds = np.minimum, np.maximum
    lower, upper = visibility.band(q_offset - k_offset, left, right, q_len, k_len, *bounds)

    q_start, q_stop = np.maximum(each(indices.q_start), 0), each(indices.q_stop, q_len)
    k_start, k_stop = np.maximum(each(indices.k_start), 0), each(indices.k_stop, k_len)
    q_start, q_stop = _reach(
        (k_start, np.minimum(k_stop, k_len)),
        (1 - upper, 1 - lower),
        (q_start, np.minimum(q_stop, q_len)),
    )
    k_start, k_stop = _reach(
        (q_start, q_stop), (lower, upper), (k_start, np.minimum(k_stop, k_len))
    )
    rows = (q_first, k_first, q_len, k_len, appended)
    return Sequences(*rows, q_offset, k_offset, lower, upper, q_start, q_stop, k_start, k_stop)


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
    if "k_new" in problem.specs:
        sequence, j = sequences.new_keys()
        entry, row = np.divmod(j, size)
        slots = block_table[sequence, entry] * size + row
        if len(set(slots.tolist())) < len(slots):
            raise ValueError("block_table sends two new tokens to the same slot of a page")


def refuse_nan(problem: Problem, sequences: Sequences, name: str, new: NDArray[Any]) -> None:
    """Check one of `problem.without_nan`. Tokens that are padding may hold anything."""
    if not (found := np.isnan(new)).any():
        return
    axes = problem.axes[name]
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


def _reach(
    sources: tuple[Integers, Integers],
    band: tuple[Integers, Integers],
    targets: tuple[Integers, Integers],
) -> tuple[Integers, Integers]:
    """The range of `targets` that a range of `sources` reaches through a band; (0, 0) if none."""
    start, _ = visibility.span(sources[0], *band, *targets, np.minimum, np.maximum)
    _, stop = visibility.span(sources[1] - 1, *band, *targets, np.minimum, np.maximum)
    some = (sources[0] < sources[1]) & (band[0] < band[1]) & (start < stop)
    return start * some, stop * some


def check_offsets(name: str, offsets: Integers, array: str, rows: int) -> tuple[Integers, Integers]:
    """(first rows, lengths) of the sequences that `offsets` packs into the `rows` of `array`."""
    lengths = offsets[1:] - offsets[:-1]
    if offsets[0] != 0:
        raise ValueError(f"{name} must start at 0, got {offsets[0]}")
    if (lengths < 0).any():
        i = (lengths < 0).argmax()
        raise ValueError(f"{name} must not fall, got {offsets[i]} and then {offsets[i + 1]}")
    if offsets[-1] > rows:
        raise ValueError(f"{name} ends at {offsets[-1]}, but {array} has {rows} rows")
    return offsets[:-1], lengths


def _cache_lengths(stored: Integers, appended: Integers, capacity: int) -> Integers:
    bad = (stored < 0) | (stored + appended > capacity)
    if bad.any():
        i = bad.argmax()
        raise ValueError(
            f"cache_lens must be 0 or more and, with the new tokens, fit the capacity {capacity}; "
            f"sequence {i} has {stored[i]} and appends {appended[i]}"
        )
    return stored + appended
