"""Checks a workload's contenders, then times them in turns."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

from tilewise.cli.bench.contenders import Contender
from tilewise.cli.bench.frameworks import Step
from tilewise.cli.bench.inputs import Array, Inputs
from tilewise.cli.bench.oracle import Oracle
from tilewise.cli.bench.workload import Workload

COLD_BYTES = 256 << 20  # read between two uses of a cold cache: several times a common L3
PATIENCE = 1.0  # seconds of turns, after which a slow contender gets no more

Turn = Callable[[], float]  # runs for a short while; gives the best seconds for a call
Clock = Callable[[Workload, Sequence[Step]], Turn]  # the steps are to be run in rotation


@dataclass
class Time:
    """A contender's best time, or why it has none."""

    column: str
    form: str
    seconds: float = math.inf
    error: str | None = None
    spent: float = 0.0


def run(contenders: Sequence[Contender], clock: Clock, rounds: int, other: Executor) -> list[Time]:
    """The contenders' times. Isolated ones run in `other`, an executor with one process."""

    def call(contender: Contender, function: Callable[..., float], *args: object) -> float:
        return other.submit(function, *args).result() if contender.isolated else function(*args)

    times = [Time(contender.column, contender.form) for contender in contenders]
    for lap in range(rounds + 1):
        for lane, (contender, best) in enumerate(zip(contenders, times, strict=True)):
            if best.error or best.spent > PATIENCE:
                continue
            with _recording_failure(best):
                if lap == 0:
                    seconds = call(contender, _enter, lane, contender, clock)
                else:
                    seconds = call(contender, _take_turn, lane)
                if seconds < math.inf:
                    best.seconds, best.spent = min(best.seconds, seconds), best.spent + seconds
    _leave()
    if any(contender.isolated for contender in contenders):
        other.submit(_leave)
    return times


@contextmanager
def _recording_failure(best: Time) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # one contender's failure must not cost the others' results
        reason = str(error).strip().partition("\n")[0]
        best.seconds, best.error = math.inf, f"{type(error).__name__}: {reason}"


# The rest runs in the contender's process, and keeps its state there for the length of a race.

_turns: dict[int, Turn] = {}
_inputs = cache(Inputs)
_oracle = cache(Oracle)


def _enter(lane: int, contender: Contender, clock: Clock) -> float:
    """Checks a contender and prepares its turns. Gives the checked call's time, if it counts."""
    w = contender.workload
    seconds = _check(contender)
    copies = [_inputs(w, n) for n in range(-(-COLD_BYTES // w.bytes_read) if w.cold else 1)]
    steps = [_step(contender, x, x.normal(x.out_shape) if w.train else None) for x in copies]
    if contender.compiles:
        for step in steps:
            step()
    _turns[lane] = clock(w, steps)
    return math.inf if contender.compiles or w.dropout or w.cold else seconds


def _check(contender: Contender) -> float:
    """Dropout is off here, since each contender draws other random bits."""
    w, get = replace(contender.workload, dropout=0.0), contender.framework.get
    oracle = _oracle(_inputs(w, 0))
    step = _step(contender, oracle.inputs, oracle.grad_out if w.train else None)
    start = time.perf_counter()
    result = step()
    seconds = time.perf_counter() - start
    oracle.check_output(result[0] if w.train else result, get)
    if w.train:
        oracle.check_gradients(result[1], get)
    return seconds


def _step(contender: Contender, inputs: Inputs, grad_out: Array) -> Step:
    framework = contender.framework
    attend = contender.build(inputs, framework.put)
    operands = {name: framework.put(x) for name, x in inputs.operands.items()}
    if grad_out is None:
        return framework.forward(attend, operands)
    return framework.train(attend, operands, framework.put(grad_out))


def _take_turn(lane: int) -> float:
    return _turns[lane]()


def _leave() -> None:
    _turns.clear()
    _inputs.cache_clear()
    _oracle.cache_clear()
