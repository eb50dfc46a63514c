"""One way to compute a workload: how its answer is checked, and the calls that are timed."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import cycle

from tilewise.cli.bench.arrays import Array, Attend, Put, Step
from tilewise.cli.bench.frameworks import NumPy
from tilewise.cli.bench.inputs import Inputs
from tilewise.cli.bench.oracle import Oracle
from tilewise.cli.bench.workload import Workload

COLD_BYTES = 256 << 20  # read between two uses of a cold cache: several times a common L3

Build = Callable[[Inputs, Put], Attend]  # does what a user would do once, outside the timing
BuildLoop = Callable[[Inputs, Put], Iterator[Step]]  # a step returns its last layer's output

# The contenders for one workload share these, until `release_inputs`.
_inputs = cache(Inputs)
_oracle = cache(Oracle)


def release_inputs() -> None:
    """Frees the arrays of the last workload."""
    _inputs.cache_clear()
    _oracle.cache_clear()


@dataclass(frozen=True)
class Contender(ABC):
    """One form of one implementation. A column of the table shows the fastest of its forms."""

    column: str
    form: str
    workload: Workload  # a peer may get an easier one: its favourite layout, fewer options
    framework: NumPy = field(kw_only=True)
    compiles: bool = field(default=False, kw_only=True)  # its first call says nothing of its speed
    isolated: bool = field(default=False, kw_only=True)  # runs in a process of its own

    @abstractmethod
    def start(self) -> tuple[Iterator[Step], float]:
        """Checks one call. Returns the calls to be timed, and the seconds that this one took.

        Raises:
            MismatchError: if the answer is not the oracle's.
        """

    def _check(self, step: Step, oracle: Oracle) -> float:
        start = time.perf_counter()
        result = step()
        seconds = time.perf_counter() - start
        w, get = self.workload, self.framework.get
        oracle.check_output(result[0] if w.train or w.derivative else result, get)
        if w.train:
            oracle.check_gradients(result[1], get)
        elif w.derivative == "jvp":
            oracle.check_tangent(result[1], get)
        elif w.derivative == "penalty":
            oracle.check_penalty(result[1], result[2], get)
        return seconds


@dataclass(frozen=True)
class SingleCall(Contender):
    """Each step is one call of attention, with any derivatives that the workload asks for."""

    build: Build

    def start(self) -> tuple[Iterator[Step], float]:
        w = self.workload
        # Dropout is off in the check, since each contender draws other random bits.
        oracle = _oracle(_inputs(replace(w.call(0), dropout=0.0), 0))
        step = self._step(oracle.inputs, oracle.grad_out if w.train or w.derivative else None)
        seconds = self._check(step, oracle)
        if w.schedule:
            return (self._step(Inputs(w.call(n))) for n in range(1, len(w.schedule))), seconds
        copies = -(-COLD_BYTES // w.bytes_read) if w.cold else 1
        if w.listed:  # other lists read other parts of the same long cache
            lists = (_inputs(w, 0).with_new_lists() for _ in range(copies))
            return cycle([*map(self._step, lists)]), seconds
        return cycle([self._step(_inputs(w, seed)) for seed in range(copies)]), seconds

    def _step(self, inputs: Inputs, grad_out: Array = None) -> Step:
        put = self.framework.put
        attend = self.build(inputs, put)
        operands = {name: put(x) for name, x in inputs.operands.items()}
        if self.workload.derivative == "jvp":
            tangents = {name: put(x) for name, x in inputs.tangents.items()}
            return self.framework.jvp(attend, operands, tangents)
        if not self.workload.train and not self.workload.derivative:
            return self.framework.forward(attend, operands)
        grad_out = inputs.normal(inputs.out_shape) if grad_out is None else grad_out
        differentiate = self.framework.train if self.workload.train else self.framework.penalty
        return differentiate(attend, operands, put(grad_out))


@dataclass(frozen=True)
class DecodeLoop(Contender):
    """Each step decodes one more token of every sequence, in all the layers of a model."""

    build: BuildLoop

    def start(self) -> tuple[Iterator[Step], float]:
        inputs = _inputs(self.workload, 0)
        steps = self.build(inputs, self.framework.put)
        return steps, self._check(next(steps), Oracle(inputs.for_call(0)))
