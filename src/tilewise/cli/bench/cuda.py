"""The GPU suite's clock, peers and limits."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewise.cli.bench.arrays import Array, Attend, Put, Step
from tilewise.cli.bench.contenders import flex, gather, sdpa
from tilewise.cli.bench.contenders.contender import Build, Contender, SingleCall
from tilewise.cli.bench.frameworks import Torch
from tilewise.cli.bench.inputs import Inputs
from tilewise.cli.bench.results import READ, Machine
from tilewise.cli.bench.timing import Turn
from tilewise.cli.bench.workload import Workload

CALLS = 10  # between two events, so that launches hide behind the kernels before them
MATMUL = 8192
READ_BYTES = 2 << 30


def machine() -> Machine:
    description = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    return Machine(description, clock, peers, measure_limits)


def clock(w: Workload, steps: Iterator[Step]) -> Turn:
    """Decode is replayed from a CUDA graph, as a server runs it."""
    calls = list(islice(steps, CALLS))

    def run() -> None:
        for call in calls:
            call()

    if not w.cold:
        return lambda: [_seconds(run) / CALLS]
    run()  # nothing may compile while a graph is captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()

    def replay(_arrays: object = calls) -> list[float]:  # a graph holds only their addresses
        return [_seconds(graph.replay) / CALLS]

    return replay


def _seconds(step: Step) -> float:
    start, stop = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    step()  # not timed: keeps the GPU busy while the timed launches are queued
    start.record()
    step()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3


def peers(w: Workload) -> Iterator[Contender]:
    peer = partial(SingleCall, framework=Torch("cuda"), compiles=True)
    if w.rule:
        yield peer(flex.COLUMN, "compiled", w, flex.build)
        return
    if w.listed:
        yield peer(gather.COLUMN, "gathered", w, partial(gather.build, 64))
        return
    masked = w.bias or (w.cached and w.rows > 1)
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION}
    if masked:
        backends["efficient"] = SDPBackend.EFFICIENT_ATTENTION
    elif not (w.window or w.shortest):
        backends["flash"] = SDPBackend.FLASH_ATTENTION
    for column, backend in backends.items():
        for form, eased, build in (sdpa.plain_form(w), *(sdpa.rewrites(w) if w.cached else ())):
            yield peer(column, form, eased, partial(_through, backend, build))
    if "flash" not in backends and not w.bias:
        eased = w.eased(None if w.layout == "packed" else "bshd")
        yield peer("flash", "called directly", eased, _flash_operator)
    if w.window or w.shortest or masked:  # each compiles for seconds, and cuDNN wins the rest
        yield peer(flex.COLUMN, "compiled", w, flex.build)


def _through(backend: SDPBackend, build: Build, inputs: Inputs, put: Put) -> Attend:
    attend = build(inputs, put)

    def forced(*qkv: Array, **rest: Array) -> Array:
        with sdpa_kernel(backend):
            return attend(*qkv, **rest)

    return forced


def _flash_operator(inputs: Inputs, put: Put) -> Attend:
    """SDPA's flash kernel has windows, packing and bottom-right causality, which SDPA hides."""
    w = inputs.workload
    offsets = put(w.cu_seqlens) if w.layout == "packed" else None
    arguments = (offsets, offsets, w.rows, w.keys, w.dropout, w.causal, False)
    window = {"window_size_left": w.window - 1, "window_size_right": 0} if w.window else {}
    return lambda *qkv: torch.ops.aten._flash_attention_forward(*qkv, *arguments, **window)[0]


def measure_limits(dtype: str) -> dict[str, float]:
    matrix = torch.randn(MATMUL, MATMUL, dtype=getattr(torch, dtype), device="cuda")
    buffer = torch.ones(READ_BYTES // 4, device="cuda")
    return {
        dtype: 2 * MATMUL**3 / _seconds(lambda: matrix @ matrix.T),
        READ: READ_BYTES / _seconds(buffer.sum),
    }
