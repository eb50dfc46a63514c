"""`attention_weights` and `key_mass` on the CPU, beside torch's matmul and softmax.

    python benchmarks/weight_costs.py [--save FILE]

Every time is a median. torch gets its fastest plain form: a scaled q, grouped heads folded into the
rows, and a causal mask that is built beforehand and added in place.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from comparison import medians, run_parts

import tilewise
from tilewise.cli.bench.report import duration, ratio
from tilewise.cli.bench.wall_clock import seconds_of

SECONDS = 0.3  # for the timed rounds of a cell, roughly


class Case(NamedTuple):
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_size: int
    causal: bool = False
    dtype: torch.dtype = torch.float32

    def __str__(self):
        heads = f"{self.heads}" + f"/{self.kv_heads}" * (self.kv_heads != self.heads)
        notes = ", causal" * self.causal + ", bfloat16" * (self.dtype == torch.bfloat16)
        return f"{heads} heads of {self.head_size}, {self.queries} x {self.keys}{notes}"


CASES = [
    Case(4, 4, 16, 16, 64),
    Case(12, 12, 128, 128, 64),
    Case(12, 12, 512, 512, 64),
    Case(8, 8, 2048, 2048, 64),
    Case(8, 8, 2048, 2048, 64, causal=True),
    Case(8, 2, 512, 512, 128, causal=True, dtype=torch.bfloat16),
    Case(32, 8, 32, 4096, 128, causal=True),
    Case(32, 8, 1, 4096, 128),
    Case(12, 12, 1, 1024, 64),
]


def unfused(q, k, hidden):
    rows = (q * q.shape[-1] ** -0.5).reshape(len(k), -1, q.shape[-1])
    scores = (rows @ k.mT).view(*q.shape[:-1], -1)
    return (scores if hidden is None else scores.add_(hidden)).softmax(-1)


def unfused_mass(q, k, hidden):
    return unfused(q, k, hidden).sum(-2, dtype=torch.float32)


def with_gradients(function, q, k, *arguments, **options):
    leaves = [x.detach().requires_grad_() for x in (q, k)]
    weights = function(*leaves, *arguments, **options)
    return torch.autograd.grad(weights, leaves, weights.detach())


COLUMNS = {
    "`attention_weights`": (tilewise.attention_weights, unfused),
    "with gradients": [partial(with_gradients, x) for x in (tilewise.attention_weights, unfused)],
    "`key_mass`": (tilewise.key_mass, unfused_mass),
}


def timed(ours, theirs, tolerance):
    """tilewise's time and its speed-up, for two calls that must agree."""
    torch.testing.assert_close(ours(), theirs(), atol=tolerance, rtol=tolerance)
    rounds = min(max(int(SECONDS / (seconds_of(ours) + seconds_of(theirs))), 5), 500)
    seconds = medians(ours, theirs, rounds=rounds)
    return f"{duration(seconds[0])} ({ratio(seconds[1] / seconds[0])})"


def cases():
    for case in CASES:
        q = torch.randn(case.heads, case.queries, case.head_size, dtype=case.dtype)
        k = torch.randn(case.kv_heads, case.keys, case.head_size, dtype=case.dtype)
        hidden = torch.full((case.queries, case.keys), -math.inf, dtype=case.dtype)
        hidden = hidden.triu(case.keys - case.queries + 1) if case.causal else None
        row, tolerance = {"case": str(case)}, 1e-4 if case.dtype == torch.float32 else 0.05
        for name, (ours, theirs) in COLUMNS.items():
            calls = partial(ours, q, k, causal=case.causal), partial(theirs, q, k, hidden)
            row[name] = timed(*calls, tolerance)
        yield row


if __name__ == "__main__":
    run_parts(__doc__, cases)
