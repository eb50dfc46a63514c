"""The implementations that are timed: tilewise and its peers."""

from collections.abc import Callable
from dataclasses import dataclass

from tilewise.cli.bench.frameworks import Attend, NumPy
from tilewise.cli.bench.inputs import Array, Inputs
from tilewise.cli.bench.workload import Workload

Put = Callable[[Array], Array]  # a NumPy array as the contender's own kind
Build = Callable[[Inputs, Put], Attend]  # does what a user would do once, outside the timing


@dataclass(frozen=True)
class Contender:
    """One way to compute a workload. A column of the table shows the best of its forms."""

    column: str
    form: str
    workload: Workload  # a peer may get an easier one: its favourite layout, fewer options
    build: Build
    framework: NumPy
    compiles: bool = False  # its first call says nothing of its speed
    isolated: bool = False  # runs in a process of its own
