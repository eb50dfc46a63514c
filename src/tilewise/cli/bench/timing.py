"""Checks a workload's contenders, warms them, and times them in turns."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

from tilewise.cli.bench.arrays import Step
from tilewise.cli.bench.contenders.contender import Contender, release_inputs
from tilewise.cli.bench.workload import Workload

FEWEST_ROUNDS, MOST_ROUNDS = 3, 9
PATIENCE = 4.0  # seconds of timed calls after which even `FEWEST_ROUNDS` is given up
LONG_CALL = 0.2  # seconds; one such call warms a contender, and timer noise is small beside it
SLOWER = 2.5  # a form that takes this many times as long as another of its column is dropped

Turn = Callable[[], list[float]]  # runs for a short while, and returns each call's seconds
Clock = Callable[[Workload, Iterator[Step]], Turn]


@dataclass
class Timing:
    """A contender's samples, or why it has none."""

    column: str
    form: str
    samples: list[float] = field(default_factory=list)
    error: str | None = None

    @property
    def seconds(self) -> float:
        """The median time of a call. It is infinite for a form that failed or was dropped."""
        return median(self.samples) if self.samples else math.inf


def measure(
    contenders: Sequence[Contender], clock: Clock, budget: float, process: Executor
) -> list[Timing]:
    """Times the contenders in rounds, until their calls have taken `budget` seconds in all.

    Isolated contenders run in `process`, an executor with one worker.
    """
    timings = [Timing(contender.column, contender.form) for contender in contenders]

    def each(indices: list[int], function: Callable[..., Any], *args: Any) -> dict[int, Any]:
        """Calls `function` in each contender's process. One that fails is left out."""
        results = {}
        for i in indices:
            with _recording_failure(timings[i]):
                call = partial(function, contenders[i], *args)
                results[i] = process.submit(call).result() if contenders[i].isolated else call()
        return results

    first_calls = each([*range(len(contenders))], start, clock)
    running = _not_slower(first_calls, timings, LONG_CALL)
    for rounds in range(1, MOST_ROUNDS + 1):
        turns = each(running, take_turn)
        for i, samples in turns.items():
            timings[i].samples += samples
        running = _not_slower({i: timings[i].seconds for i in turns}, timings)
        spent = sum(sum(timings[i].samples) for i in running)
        if spent > (budget if rounds >= FEWEST_ROUNDS else max(budget, PATIENCE)):
            break
    finish()
    if any(contender.isolated for contender in contenders):
        process.submit(finish)
    return timings


def _not_slower(seconds: dict[int, float], timings: list[Timing], floor: float = 0) -> list[int]:
    """Drops the forms that take over `floor` seconds and cannot be the fastest of their column."""
    kept = []
    for i, own in seconds.items():
        rivals = [time for j, time in seconds.items() if timings[j].column == timings[i].column]
        if own > max(floor, SLOWER * min((time for time in rivals if time), default=own)):
            timings[i].samples.clear()
        else:
            kept.append(i)
    return kept


@contextmanager
def _recording_failure(timing: Timing) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # one contender's failure must not cost the others' results
        reason = str(error).strip().partition("\n")[0]
        timing.samples, timing.error = [], f"{type(error).__name__}: {reason}"


# The rest runs in the contender's process, which keeps the turns until `finish`.

_turns: dict[tuple[str, str], Turn] = {}


def start(contender: Contender, clock: Clock) -> float:
    """Checks and warms a contender. Returns its first call's seconds, or 0 if they say nothing."""
    w = contender.workload
    steps, seconds = contender.start()
    if contender.compiles or w.dropout:  # the checked call ran without dropout
        seconds = 0.0
    _turns[contender.column, contender.form] = turn = clock(w, steps)
    if seconds < LONG_CALL or w.schedule:  # all must have reached the same place in a schedule
        turn()
    return seconds


def take_turn(contender: Contender) -> list[float]:
    return _turns[contender.column, contender.form]()


def finish() -> None:
    _turns.clear()
    release_inputs()
