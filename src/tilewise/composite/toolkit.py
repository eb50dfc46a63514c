"""What the composite back end needs of a framework, beyond the operations that a rule uses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilewise.problem.call import Array
from tilewise.rules.evaluate import Operations


class Toolkit(NamedTuple):
    operations: Operations
    arange: Callable[[Any, Any], Array]
    swap: Callable[[Array, int, int], Array]  # exchanges two axes
    matmul: Callable[[Array, Array], Array]  # at the full precision of the operands
    adopt: Callable[[Any], Array]  # turns an index into integers on the device of q
    # The contents of an array, or None while a graph is being traced.
    contents: Callable[[Array], np.ndarray[Any, Any] | None]
    one_block: bool = False  # set if the sizes may be symbolic, which rules out a loop over blocks
