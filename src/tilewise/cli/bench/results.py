"""What a run has measured, and the machine that it is measured on."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tilewise.cli.bench.contenders import Contender, ours
from tilewise.cli.bench.race import Clock, Time
from tilewise.cli.bench.workload import Workload

READ = "read"


@dataclass
class Limits:
    """The best rates seen so far: FLOP/s by dtype, and bytes/s under `READ`."""

    rates: dict[str, float] = field(default_factory=dict)

    def update(self, rates: dict[str, float]) -> None:
        self.rates |= {name: max(rate, self.rates.get(name, 0)) for name, rate in rates.items()}

    def seconds(self, w: Workload, dtype: str | None = None) -> float:
        """The least time that the arithmetic, or else the reading, can take."""
        return max(w.flops / self.rates[dtype or w.dtype], w.bytes_read / self.rates[READ])


@dataclass(frozen=True)
class Result:
    """One workload's times. A contender that is missing or failed has an infinite time."""

    workload: Workload
    times: list[Time]

    def best(self, column: str) -> Time:
        forms = [time for time in self.times if time.column == column]
        return min(forms, key=lambda time: time.seconds, default=Time(column, ""))

    @property
    def ours(self) -> Time:
        return self.best(ours.COLUMN)

    @property
    def fastest_peer(self) -> float:
        return min((t.seconds for t in self.times if t.column != ours.COLUMN), default=math.inf)

    def speedup(self, seconds: float) -> float | None:
        """How many times faster than `seconds` tilewise is, if both are known."""
        return seconds / self.ours.seconds if max(seconds, self.ours.seconds) < math.inf else None


@dataclass(frozen=True)
class Machine:
    """All that differs between the suites."""

    description: str
    clock: Clock
    peers: Callable[[Workload], Iterable[Contender]]
    measure_limits: Callable[[str], dict[str, float]]  # by dtype, for `Limits.update`
    target: Callable[[Result, Limits], float]  # seconds; infinite if a peer it needs is missing
