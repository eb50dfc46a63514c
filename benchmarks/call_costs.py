"""What a call costs on the CPU apart from its arithmetic: new lengths, page tables and drop-ins.

    python benchmarks/call_costs.py [--only PART ...] [--save FILE]

Every time is a median, in float32.
"""

import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import median
from unittest import mock

import numpy as np
import torch
from comparison import compared, medians, memory, run_parts
from torch.nn.functional import scaled_dot_product_attention

import tilewise
from tilewise.cli.bench import suites
from tilewise.cli.bench.contenders import ours
from tilewise.cli.bench.report import duration
from tilewise.cli.bench.wall_clock import seconds_of
from tilewise.cpu.launch import Launcher

ROUNDS = 2000  # for a call of a few microseconds
FIRST_CALLS = """
import time, numpy as np
start = time.perf_counter()
import tilewise
imported = time.perf_counter()
tilewise.attention(*np.ones((3, 1, 4, 256, 64), "float32"), causal=True)
print(imported - start, time.perf_counter() - imported)
"""


def new_lengths():
    """Each call with new lengths, and then the very same call again."""
    for w in suites.CHANGING:
        if w.append == "KVCache":  # a step cannot be repeated
            continue
        steps, _ = ours.contender(replace(w, via="torch")).start()
        pairs = []
        while prepared := list(islice(steps, 40)):
            pairs += [(seconds_of(step), seconds_of(step)) for step in prepared]
        new, repeated = map(median, zip(*pairs, strict=True))
        yield compared(f"{w.name}, new lengths", new, "the same call again", repeated)


@contextmanager
def timing_native_calls():
    """Yields a list that gets the seconds of each hand-over to the generated code."""
    seconds = []

    def timed(method):
        def run(*args):
            start = time.perf_counter()
            result = method(*args)
            seconds.append(time.perf_counter() - start)
            return result

        return run

    with mock.patch.multiple(Launcher, start=timed(Launcher.start), finish=timed(Launcher.finish)):
        yield seconds


def many_sequences(sequences=10_000, layers=12):
    """How much of a `KVCache` step is spent outside the kernels, NumPy's operations included."""
    cache = tilewise.KVCache(
        layers=layers, kv_heads=1, head_size=64, dtype=torch.float32, page_size=16
    )
    for name in range(sequences):
        cache.add(name)

    def forward(tokens, q, k, v):
        with cache.step(tokens) as step:
            for layer in range(layers):
                step.attend(layer, q, k, v)

    prompts = {name: 2 + name % 6 for name in range(sequences)}
    forward(prompts, *torch.randn(3, sum(prompts.values()), 1, 64))
    qkv = [torch.randn(sequences, heads, 64) for heads in (4, 1, 1)]
    step, times = partial(forward, dict.fromkeys(prompts, 1), *qkv), []
    step()
    for _ in range(7):
        with timing_native_calls() as native:
            whole = seconds_of(step)
        times.append((whole - sum(native), whole))
    python, whole = map(median, zip(*times, strict=True))
    what = f"Python in a `KVCache` step of {sequences:,} short sequences and {layers} layers"
    yield compared(what, python, "the whole step", whole)


def page_tables(batch=256, page_size=64, steps=200):
    """Two pages in use for each sequence, in a table with 8,192 columns and in one with two."""
    q, (k, v) = torch.randn(batch, 4, 1, 64), torch.randn(2, 2 * batch, 1, page_size, 64)
    narrow = torch.randperm(2 * batch, dtype=torch.int32).view(batch, 2)
    wide = torch.nn.functional.pad(narrow, (0, 8190))
    lengths = torch.randint(page_size + 1, 2 * page_size + 1, (2 * steps + 3, batch)).int()
    unused = iter(lengths)

    def step(table):
        tilewise.cached_attention(q, k, v, next(unused), block_table=table)

    step(wide)
    before = memory("VmRSS")
    times = medians(partial(step, wide), partial(step, narrow), rounds=steps)
    growth = memory("VmRSS") - before
    yield compared("a page table of (256, 8192), two pages in use", times[0], "(256, 2)", times[1])
    yield {"what": f"growth in memory over {steps} such steps", "cost": f"{growth / 2**20:.1f} MiB"}


def empty_calls():
    """Calls with almost no work."""
    qkv = list(torch.randn(3, 1, 4, 2, 64))
    leaves = [x.clone().requires_grad_() for x in qkv]

    def train(attention):
        torch.autograd.grad(attention(*leaves), leaves, qkv[0])

    calls = {
        "on NumPy arrays": partial(tilewise.attention, *(x.numpy() for x in qkv)),
        "on torch tensors": partial(tilewise.attention, *qkv),
        "forward and backward": partial(train, tilewise.attention),
    }
    forward = partial(scaled_dot_product_attention, *qkv)
    peers = forward, forward, partial(train, scaled_dot_product_attention)
    for (name, call), peer in zip(calls.items(), peers, strict=True):
        own, sdpa = medians(call, peer, rounds=ROUNDS)
        yield compared(f"a call with almost no work, {name}", own, "SDPA", sdpa)


def drop_ins():
    """Each drop-in's tiny call, beside the same work asked of tilewise directly."""
    import transformers

    q, k, v = torch.randn(3, 1, 4, 2, 64)
    views = [x.transpose(1, 2) for x in (q, k, v)]
    direct = partial(tilewise.attention, q, k, v, causal=True)
    direct_views = partial(direct, layout="bshd")
    sdpa = partial(tilewise.torch.scaled_dot_product_attention, is_causal=True)
    keywords = {"dropout": 0.0, "scaling": 0.125, "position_ids": None, "use_cache": True}
    layer = partial(tilewise.transformers.attention_forward, torch.nn.Module(), **keywords)
    mask = transformers.AttentionMaskInterface()["tilewise"](batch_size=1, q_length=4, kv_length=4)
    flash = partial(tilewise.flash_attn.flash_attn_func, causal=True)

    def patched():
        torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    calls = {
        "`scaled_dot_product_attention`": (partial(sdpa, q, k, v), direct),
        "`scaled_dot_product_attention`, transposed views": (partial(sdpa, *views), direct_views),
        "torch's function under `patch()`": (patched, direct),
        "transformers' attention function": (partial(layer, *views, mask), direct_views),
        "`flash_attn_func`": (partial(flash, q, k, v), direct_views),
    }
    for name, pair in calls.items():
        with tilewise.torch.patch() if pair[0] is patched else nullcontext():
            whole, core = medians(*pair, rounds=ROUNDS)
        yield compared(name, whole, "`tilewise.attention`", core)


def first_calls():
    """The import and the first kernel's compilation, in fresh processes."""
    runs = [subprocess.check_output([sys.executable, "-c", FIRST_CALLS]).split() for _ in range(3)]
    names = "`import tilewise`, after NumPy", "the first causal call, which compiles its kernel"
    for name, seconds in zip(names, np.median(np.array(runs, float), axis=0), strict=True):
        yield {"what": name, "cost": duration(seconds)}


if __name__ == "__main__":
    run_parts(__doc__, new_lengths, many_sequences, page_tables, empty_calls, drop_ins, first_calls)
