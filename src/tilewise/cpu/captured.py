"""Room for the gradients of captured arrays (see `kernels.ordering`)."""

from typing import Any

import numpy as np

from tilewise.cpu.kernels.ordering import adds_by_chunk
from tilewise.cpu.threads import get_num_threads
from tilewise.problem.call import Call

COPY_BYTES = 2**22  # of all copies together, unless the threads could not work with so few
COPIES_PER_THREAD = 4  # then a task seldom has to wait for the one that had its copy before
FEWEST_COPIES = 4  # where tasks cannot share one
SMALL = 2**16  # elements; a smaller array sums in float64, as each may get millions of terms


def allocate_copies(call: Call, name: str, gradient: np.ndarray[Any, Any]) -> Any:
    """Zeroed copies of a gradient, on a new first axis. One large copy is the gradient itself."""
    assert call.options.rules is not None
    threads = get_num_threads()
    by_chunk = "k_offset" not in call.indices and adds_by_chunk(call.options.rules, name)
    dtype = np.dtype(np.float64) if gradient.size <= SMALL else gradient.dtype
    affordable = COPY_BYTES // max(gradient.size * dtype.itemsize, 1)
    fewest = 1 if by_chunk else min(threads, FEWEST_COPIES)
    copies = max(min(affordable, COPIES_PER_THREAD * threads), fewest) if threads > 1 else 1
    if copies == 1 and gradient.size > SMALL:
        return gradient[None]
    return np.zeros((copies, *gradient.shape), dtype)


def sum_copies(copies: np.ndarray[Any, Any], gradient: np.ndarray[Any, Any]) -> None:
    if copies.base is None:
        np.sum(copies, axis=0, dtype=copies.dtype, out=gradient)
