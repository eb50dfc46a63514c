"""Times a contender's turn on the CPU."""

import time
from collections.abc import Iterator
from itertools import islice

from tilewise.cli.bench.arrays import Step
from tilewise.cli.bench.timing import MOST_ROUNDS, Turn
from tilewise.cli.bench.workload import Workload

TURN = 0.04  # seconds
FEWEST_CALLS = 6  # in a turn with changing lengths; the first finds the threads asleep


def clock(w: Workload, steps: Iterator[Step]) -> Turn:
    """A turn repeats the call for a fixed time, or takes the next calls of a schedule."""

    def repeated() -> list[float]:
        deadline, samples = time.perf_counter() + TURN, [seconds_of(next(steps))]
        while time.perf_counter() < deadline:
            samples.append(seconds_of(next(steps)))
        _wait_for_idle_threads()
        return samples

    def changing() -> list[float]:
        count = max(len(w.schedule) // (MOST_ROUNDS + 1), FEWEST_CALLS)  # one turn only warms
        prepared = list(islice(steps, count))
        samples = [seconds_of(step) for step in prepared]
        _wait_for_idle_threads()
        return samples

    return changing if w.schedule else repeated


def seconds_of(step: Step) -> float:
    """Runs `step` once, and returns how long it took."""
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def _wait_for_idle_threads() -> None:
    """A thread pool spins for a while after its last call, which would slow the next contender."""
    for _ in range(60):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return
