"""Times candidates for the tables in `tilewise.gpu.tiles` on this machine's GPU.

    python benchmarks/tune_gpu.py CANDIDATES.json

The file lists trials such as `{"size": 128, "loads": ["full-4k", "causal-1k"], "HOPPER":
{"forward": [128, 128, 4, 2]}}`. A trial's `HOPPER` (null turns the Hopper kernels off) and
`GENERAL` replace the tiles of the kernels that they name. Results are compared with the first
trial's.
"""

import json
import multiprocessing
import os
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch

import tilewise
from tilewise.gpu import tiles
from tilewise.gpu.launch import Launch

TOKENS, WIDTH = 16_384, 2048
PATIENCE = 60  # seconds to compile a trial


def workload(name, size, small=False):
    """A step that returns its results: forward and backward, or for `decode-N` N queries."""
    kind, number = name.split("-")[:2]
    generator = torch.Generator("cuda").manual_seed(0)

    def random(*shape):
        dtype = torch.float32 if kind == "float32" else torch.bfloat16
        return torch.randn(shape, device="cuda", dtype=dtype, generator=generator)

    if kind in ("decode", "paged", "float8", "long", "few"):
        batch, heads, keys = {"long": (1, 1, 131_072), "few": (4, 8, 4096)}.get(kind, (16, 8, 8192))
        keys //= 8 if small else 1
        q, options = random(batch, 4 * heads, int(number), size), {}
        shape = batch, heads, keys, size
        if kind in ("paged", "float8"):
            shape = batch * keys // 16, heads, 16, size
            pages = torch.randperm(shape[0], device="cuda", generator=generator)
            options["block_table"] = pages.int().view(batch, -1)
        k, v, lens = random(*shape), random(*shape), torch.full((batch,), keys, device="cuda")
        if kind == "float8":
            k, v = (x.to(torch.float8_e4m3fn) for x in (k, v))
            options["k_scale"] = options["v_scale"] = torch.ones(shape[:-1], device="cuda")
        return lambda: (tilewise.cached_attention(q, k, v, lens, **options),)

    length, heads = (1000, 3) if small else (int(number[:-1]) * 1024, WIDTH // size)
    shape, options = (2 if small else TOKENS // length, heads, length, size), {}
    function = tilewise.attention
    if kind == "packed":
        lengths = np.random.default_rng(0).permutation(np.geomspace(length, 64, 16).astype(int))
        shape, function = (lengths.sum(), heads, size), tilewise.varlen_attention
        options["cu_seqlens_q"] = torch.tensor([0, *lengths.cumsum()], device="cuda")
    leaves = [random(*shape).requires_grad_() for _ in "qkv"]
    if kind == "bias":
        leaves.append(options.setdefault("bias", random(heads, length, length).requires_grad_()))
    options |= {
        "window": {"window": length // 8, "sinks": random(heads)},
        "softcap": {"softcap": 30.0},
        "dropout": {"dropout": 0.1, "seed": 0},
        "alibi": {"alibi_slopes": random(heads).abs() / 64},
    }.get(kind, {})
    d_out = random(*shape)

    def step():
        out = function(*leaves[:3], causal=kind not in ("full", "bias"), **options)
        return out, *torch.autograd.grad(out, leaves, d_out)

    return step


def applied(trial):
    """A context in which plans are built with the trial's tiles."""
    stack = ExitStack()
    stack.enter_context(mock.patch("tilewise.arrays.plans._plans", {}))
    for key, name in ("GENERAL", "choose"), ("HOPPER", "choose_hopper"):
        given, default = trial.get(key, {}), getattr(tiles, name)

        def choose(kernel, *rest, given=given, default=default):
            if given is None:
                return None
            return tiles.Tiles(*given[kernel]) if kernel in given else default(kernel, *rest)

        stack.enter_context(mock.patch.object(tiles, name, choose))
    for name, value in trial.get("constants", {}).items():
        stack.enter_context(mock.patch(f"tilewise.gpu.{name}", value))
    return stack


def compile_trial(trial):
    with applied(trial):
        for name in trial["loads"]:
            workload(name, trial["size"], small=True)()
    torch.cuda.synchronize()


def passing(trials):
    """Each first runs in a process of its own, which may crash or hang."""
    waiting, running = list(trials), {}
    while waiting or running:
        if waiting and len(running) < os.cpu_count():
            process = multiprocessing.get_context("fork").Process(
                target=compile_trial, args=waiting[:1]
            )
            process.start()
            running[process] = waiting.pop(0), time.monotonic()
        for process, (trial, start) in list(running.items()):
            if process.is_alive() and time.monotonic() - start > PATIENCE:
                process.kill()
            if not process.is_alive():
                del running[process]
                if process.exitcode == 0:
                    yield trial
                else:
                    print("failed:", process.exitcode, trial, flush=True)
        time.sleep(0.02)


def microseconds(step, repeats=5):
    """The median time of each kernel, and of the whole step replayed from a graph."""
    events, launch = defaultdict(list), Launch.__call__

    def timed(self, *arrays, key=None):
        pair = [torch.Event("cuda", enable_timing=True) for _ in range(2)]
        pair[0].record()
        self.replay() if key else launch(self, *arrays)
        pair[1].record()
        events[key or self.compiled.name].append(pair)

    step()
    with mock.patch.object(Launch, "__call__", timed):
        for _ in range(repeats):
            torch.cuda._sleep(2 * 10**6)  # the launches queue up behind this
            step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(2):
            step()
    for _ in range(repeats):
        timed(graph, key="step")
    torch.cuda.synchronize()
    times = {n: statistics.median(a.elapsed_time(b) for a, b in x) * 1e3 for n, x in events.items()}
    return times | {"step": times["step"] / 2}


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        trials = json.load(file)
    samples = {}
    for trial in sorted(passing(trials), key=trials.index):
        print(json.dumps({key: x for key, x in trial.items() if key != "loads"}))
        for name in trial["loads"]:
            with applied(trial):
                step = workload(name, trial["size"])
                sample = torch.cat([x.detach().flatten()[::101].float() for x in step()])
                times = [f"{kernel} {t:.0f}" for kernel, t in microseconds(step).items()]
            first = samples.setdefault((name, trial["size"]), sample)
            error = (sample - first).norm() / first.norm()
            print(f"  {name:10}", *times, "" if error < 0.01 else f"OFF BY {error}", flush=True)
