"""The tiled reference against the dense one, for several block shapes and both key orders."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewise.cli.check.variants import TOLERANCES, Array, Record, largest_error
from tilewise.reference import dense, tiled

QUERIES, KEYS, HEAD_SIZE = 50, 70, 16
BLOCKS = [(1, 7), (7, 1), (16, 16), (13, 32), (64, 128)]


def check(seed: int) -> Iterator[Record]:
    """A record for each block shape, then for two inputs that break a naive softmax."""
    rng = np.random.default_rng(seed)
    q, k, v = (rng.standard_normal((length, HEAD_SIZE)) for length in (QUERIES, KEYS, KEYS))
    for blocks in BLOCKS:
        yield _record("causal", blocks, (q, k, v), causal=True)
    yield _record("q and k times 1,000", (16, 16), (1000 * q, 1000 * k, v))
    future = {"causal": True, "q_offset": 0, "k_offset": QUERIES}
    yield _record("all keys in the future", (16, 16), (q, k, v), **future)


def _record(case: str, blocks: tuple[int, int], qkv: tuple[Array, ...], **options: Any) -> Record:
    (q, k, v), (block_q, block_k) = qkv, blocks
    expected, tiles = dense(q, k, v, **options), range(-(-KEYS // block_k))
    errors = {}
    for name, order in ("in order", tiles), ("reversed", tiles[::-1]):
        out, row_max, row_sum = tiled(
            q, k, v, block_q=block_q, block_k=block_k, key_order=order, **options
        )
        with np.errstate(divide="ignore"):  # an empty row has log(0)
            errors[name] = largest_error((out, row_max + np.log(row_sum)), expected)
    largest_score = np.abs(q @ k.T).max() / np.sqrt(HEAD_SIZE)
    tolerance = TOLERANCES["float64"] + 16 * float(np.spacing(largest_score))
    return {
        "case": case,
        "blocks": blocks,
        "shapes": {"q": q.shape, "k": k.shape, "v": v.shape},
        "errors": errors,
        "row_max": (float(row_max.min()), float(row_max.max())),
        "row_sum": (float(row_sum.min()), float(row_sum.max())),
        "tolerance": tolerance,
        "ok": all(error <= tolerance for error in errors.values()),
    }
