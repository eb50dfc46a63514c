"""Room for the summary of a mask (see `kernels.mask_summary`)."""

import math
from typing import Any

import numpy as np

from tilewise.cpu.kernels.mask_summary import BAND
from tilewise.cpu.simd.memory import CACHE_LINE
from tilewise.cpu.simd.values import ceil_div, round_up
from tilewise.problem.record import Entry, Record


def allocate_summary(mask: Entry, record: Record, k_len: int) -> np.ndarray[Any, Any]:
    """It has the axes of the mask, with size 1 wherever the mask is broadcast or has stride 0."""
    axes = zip(record[mask.sizes], record[mask.strides], strict=True)
    sizes = [size if stride else min(size, 1) for size, stride in axes]
    *leading, queries, keys = [1, 1][len(sizes) :] + sizes
    shape = (*leading, ceil_div(queries, BAND), round_up(keys, CACHE_LINE))
    # A vector that starts at the last key may reach past the end of its row.
    summary = np.ndarray(shape, np.uint8, np.empty(math.prod(shape) + CACHE_LINE, np.uint8))
    # Where all keys are alike, a row is one whole vector, which is read for every key.
    return summary[..., :1] if keys == 1 < k_len else summary
