"""What a `mask_mod` or a `score_mod` costs on the CPU, beside the nearest call without one.

    python benchmarks/rule_costs.py [--only PART ...] [--save FILE]

Every time is a median, in float32, and includes tracing the rule and finding its tiles.
"""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from statistics import median

import numpy as np
import torch
from comparison import compared, medians, memory, run_parts

import tilewise
from tilewise.cli.bench.report import duration
from tilewise.cli.bench.rules import NAMED_RULES
from tilewise.cli.bench.wall_clock import seconds_of


def same_result(what, with_rule, baseline, without, rounds):
    """A row for two calls, which must agree."""
    np.testing.assert_allclose(with_rule(), without(), atol=1e-4)
    seconds = medians(with_rule, without, rounds=rounds)
    return compared(what, seconds[0], baseline, seconds[1])


def in_fresh_process(function, *args):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *args).result()


def built_in_options(heads=8, tokens=2048):
    """Rules that spell out an option."""
    attend = partial(tilewise.attention, *torch.randn(3, 1, heads, tokens, 64))
    slopes, bias = 2.0 ** -torch.arange(1, heads + 1), torch.randn(heads, tokens, tokens)
    mask = torch.rand(tokens, tokens) < 0.5
    spellings = {
        "causal": ({"causal": True}, {"mask_mod": lambda b, h, i, j: j <= i}),
        "window": (
            {"causal": True, "window": 256},
            {"mask_mod": lambda b, h, i, j: (j <= i) & (i - j < 256)},
        ),
        "k_range": ({"k_range": (0, 700)}, {"mask_mod": lambda b, h, i, j: j < 700}),
        "mask": ({"mask": mask}, {"mask_mod": lambda b, h, i, j: mask[i, j]}),
        "softcap": ({"softcap": 30.0}, {"score_mod": lambda s, *_: 30 * torch.tanh(s / 30)}),
        "alibi_slopes": (
            {"alibi_slopes": slopes},
            {"score_mod": lambda s, b, h, i, j: s - slopes[h] * abs(i - j)},
        ),
        "bias": ({"bias": bias}, {"score_mod": lambda s, b, h, i, j: s + bias[h, i, j]}),
    }
    for name, (option, rule) in spellings.items():
        calls = partial(attend, **rule), "the option", partial(attend, **option)
        yield same_result(f"`{name}` as a rule", *calls, rounds=11)


def million_tokens(tokens=1_000_000):
    """Causal documents, whose random lengths average 200."""
    lengths = np.random.default_rng(0).integers(1, 400, tokens // 100)
    document = torch.from_numpy(np.repeat(np.arange(len(lengths)), lengths)[:tokens])
    offsets = np.cumsum([0, *np.bincount(document)])
    qkv = torch.randn(3, tokens, 1, 64)

    def same_document(b, h, i, j):
        return (document[i] == document[j]) & (j <= i)

    by_rule = partial(tilewise.attention, *qkv, layout="bshd", mask_mod=same_document)
    packed = partial(tilewise.varlen_attention, *qkv, offsets, causal=True)
    what = f"{tokens:,} tokens of causal documents, by `mask_mod`"
    yield same_result(what, by_rule, "`varlen_attention`", packed, rounds=3)


def training_step(heads, tokens, head_size, t5):
    """A forward and backward pass, in which a T5 table gets its gradient too."""
    *qkv, grad_out = (torch.randn(1, heads, tokens, head_size) for _ in range(4))
    rule = NAMED_RULES["t5"](tokens, heads, torch.from_numpy)
    leaves = [x.requires_grad_() for x in (*qkv, *(rule.learned.values() if t5 else ()))]
    attend = partial(tilewise.attention, *qkv, score_mod=rule.score_mod if t5 else None)
    return lambda: torch.autograd.grad(attend(), leaves, grad_out)


def t5_training():
    seconds = medians(*(training_step(8, 2048, 64, t5) for t5 in (True, False)), rounds=5)
    yield compared("training with a T5 table, 2,048 tokens", seconds[0], "no bias", seconds[1])


def peak_growth(tokens):
    training_step(1, 2048, 16, t5=True)()  # compiles the kernels
    step, before = training_step(1, tokens, 16, t5=True), memory("VmRSS")
    step()
    return memory("VmHWM") - before


def t5_memory():
    """One head of 16, so that anything quadratic would stand out."""
    for tokens in 16_384, 32_768:
        what = f"the peak memory of such a step, with one head of 16 and {tokens:,} tokens"
        yield {"what": what, "cost": f"{in_fresh_process(peak_growth, tokens) / 2**20:.0f} MiB"}


def first_call_seconds():
    qkv, seconds = torch.randn(3, 1, 2, 512, 64), {}
    for name, make in NAMED_RULES.items():
        rule = make(512, 2, torch.from_numpy)
        mods = {"mask_mod": rule.mask_mod, "score_mod": rule.score_mod}
        seconds[name] = seconds_of(partial(tilewise.attention, *qkv, **mods))
    return seconds


def first_calls():
    """Each named rule's first call, which compiles its kernel."""
    seconds = in_fresh_process(first_call_seconds).values()
    for name, statistic in ("median", median), ("slowest", max):
        what = f"a new rule's first call, the {name} of {len(seconds)}"
        yield {"what": what, "cost": duration(statistic(seconds))}


def small_calls():
    """4 heads of 16 tokens."""
    qkv = torch.randn(3, 1, 4, 16, 64)
    for kind, arrays in ("NumPy arrays", qkv.numpy()), ("torch tensors", qkv):
        attend = partial(tilewise.attention, *arrays)
        by_rule = partial(attend, mask_mod=lambda b, h, i, j: (j <= i) & (i - j < 8))
        by_option = partial(attend, causal=True, window=8)
        what = f"a small call with a window as a rule, on {kind}"
        yield same_result(what, by_rule, "the option", by_option, rounds=2000)


if __name__ == "__main__":
    parts = built_in_options, million_tokens, t5_training, t5_memory, first_calls, small_calls
    run_parts(__doc__, *parts)
