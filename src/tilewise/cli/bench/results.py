"""What a run has measured, and the machine that it is measured on."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tilewise.cli.bench.contenders import ours
from tilewise.cli.bench.contenders.contender import Contender
from tilewise.cli.bench.timing import Clock, Timing
from tilewise.cli.bench.workload import Workload

READ = "read"

Peers = Callable[[Workload], Iterable[Contender]]


@dataclass
class Limits:
    """The best rates seen so far: FLOP/s by dtype, and bytes/s under `READ`."""

    rates: dict[str, float] = field(default_factory=dict)

    def update(self, rates: dict[str, float]) -> None:
        self.rates |= {name: max(rate, self.rates.get(name, 0)) for name, rate in rates.items()}

    def seconds(self, w: Workload) -> float:
        """The least time that the arithmetic, or else the reading, can take."""
        return max(w.flops / self.rates[w.dtype], w.bytes_read / self.rates[READ])


@dataclass(frozen=True)
class Result:
    """One workload's timings. A contender that is missing or failed has an infinite time."""

    workload: Workload
    timings: list[Timing]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(timing.column for timing in self.timings))

    def best(self, column: str) -> Timing:
        forms = [timing for timing in self.timings if timing.column == column]
        return min(forms, key=lambda timing: timing.seconds)

    @property
    def ours(self) -> Timing:
        return self.best(ours.COLUMN)

    @property
    def fastest_peer(self) -> float:
        return min((t.seconds for t in self.timings if t.column != ours.COLUMN), default=math.inf)

    def speedup(self, seconds: float) -> float | None:
        """How many times as fast as `seconds` tilewise is, if both are known."""
        return seconds / self.ours.seconds if max(seconds, self.ours.seconds) < math.inf else None


@dataclass(frozen=True)
class Machine:
    """All that differs between the CPU's suite and the GPU's."""

    description: str
    clock: Clock
    peers: Peers
    measure_limits: Callable[[str], dict[str, float]]  # by dtype, for `Limits.update`
