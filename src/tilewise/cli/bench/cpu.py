"""The CPU suite's peers and limits."""

import platform
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec

import llvmlite.binding as llvm

from tilewise.cli.bench.contenders import ort
from tilewise.cli.bench.contenders.contender import Contender
from tilewise.cli.bench.results import READ, Machine, Peers
from tilewise.cli.bench.wall_clock import clock
from tilewise.cli.bench.workload import ITEM_BYTES, Workload
from tilewise.cpu import limits
from tilewise.cpu.simd.targets import current_target


def machine(threads: int) -> Machine:
    cpu = f"{llvm.get_host_cpu_name()}, {current_target().name}"
    description = f"{platform.machine()} CPU ({cpu}), threads: {threads}"
    return Machine(description, clock, peers, measure_limits)


def sweep_machine(threads: int) -> Machine:
    """Only SDPA as a peer, and no limits, since the cases differ in their threads."""
    return replace(machine(threads), peers=sdpa_peers, measure_limits=lambda _: {})


def peers(w: Workload) -> Iterator[Contender]:
    if not w.rule:  # only FlexAttention takes one
        yield from sdpa_peers(w)
    if w.derivative or w.listed:  # the others have no such derivative, and take no lists
        return
    if w.schedule:  # the others would bind buffers or build a block mask for every call
        return
    if find_spec("onnxruntime") and find_spec("onnx") and not w.rule:
        yield from _in_both_dtypes(ort.contenders, w)
    if find_spec("torch"):
        from tilewise.cli.bench.contenders import flex

        yield from _in_both_dtypes(flex.contenders, w)


def sdpa_peers(w: Workload) -> Iterator[Contender]:
    if find_spec("torch"):
        from tilewise.cli.bench.contenders import gather, sdpa

        yield from _in_both_dtypes(gather.contenders if w.listed else sdpa.contenders, w)


def _in_both_dtypes(contenders: Peers, w: Workload) -> Iterator[Contender]:
    """A peer may be faster in float32 than in half precision. The conversion is not timed."""
    yield from contenders(w)
    if ITEM_BYTES[w.dtype] == 2:
        for widened in contenders(replace(w, dtype="float32")):
            yield replace(widened, form=f"{widened.form}, in float32")


def measure_limits(dtype: str) -> dict[str, float]:
    return {dtype: limits.flop_rate(dtype), READ: limits.read_rate()}
