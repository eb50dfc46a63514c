"""The CPU suite's clock, peers, limits and target."""

import math
import platform
import time
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from itertools import cycle

from tilewise.cli.bench.contenders import Contender, ort
from tilewise.cli.bench.frameworks import Step, Torch
from tilewise.cli.bench.race import Turn
from tilewise.cli.bench.results import READ, Limits, Machine, Result
from tilewise.cli.bench.workload import Workload

TURN = 0.06  # seconds
PLAIN = "SDPA"


def machine(threads: int) -> Machine:
    cpu = import_module("llvmlite.binding").get_host_cpu_name()
    description = f"{platform.machine()} CPU ({cpu}), threads: {threads}"
    return Machine(description, clock, peers, measure_limits, target)


def sweep_machine(threads: int) -> Machine:
    """Only the plain SDPA call as a peer, and no limits: the cases differ in their threads."""
    return Machine(machine(threads).description, clock, plain_peer, lambda _: {}, sweep_target)


def clock(w: Workload, steps: Sequence[Step]) -> Turn:
    rotation = cycle(steps)

    def turn() -> float:
        best, deadline = math.inf, time.perf_counter() + TURN
        while (start := time.perf_counter()) < deadline or best == math.inf:
            next(rotation)()
            best = min(best, time.perf_counter() - start)
        _settle()
        return best

    return turn


def _settle() -> None:
    """Waits until this process's idle threads stop spinning, which would slow the next turn."""
    for _ in range(30):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def plain_peer(w: Workload) -> Iterator[Contender]:
    if find_spec("torch"):
        from tilewise.cli.bench.contenders import sdpa

        yield Contender(PLAIN, *sdpa.plain_form(w), Torch())


def peers(w: Workload) -> Iterator[Contender]:
    yield from plain_peer(w)
    if find_spec("torch"):
        from tilewise.cli.bench.contenders import sdpa

        yield from (Contender("torch, rewritten", *form, Torch()) for form in sdpa.rewrites(w))
    if find_spec("onnxruntime") and find_spec("onnx"):
        yield from ort.contenders(w)


def measure_limits(dtype: str) -> dict[str, float]:
    limits = import_module("tilewise.cpu.limits")
    rates = {name: limits.flop_rate(name) for name in {dtype, "float32"}}
    return rates | {READ: limits.read_rate()}


def target(result: Result, limits: Limits) -> float:
    """2x the fastest peer or 85% of the limit, and never under 40% of the float32 limit.

    A tiny call only has to match SDPA.
    """
    w = result.workload
    if w.tiny:
        return result.best(PLAIN).seconds
    if result.fastest_peer == math.inf:
        return math.inf
    easier = max(result.fastest_peer / 2, limits.seconds(w) / 0.85)
    return min(easier, limits.seconds(w, "float32") / 0.4)


def sweep_target(result: Result, limits: Limits) -> float:
    """At most 10% or 10 µs behind SDPA."""
    return max(result.fastest_peer * 1.1, result.fastest_peer + 10e-6)
