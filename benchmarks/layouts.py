"""What the order of a cache's axes in memory costs a decoding step on the CPU.

    python benchmarks/layouts.py [--save FILE]

One query meets 4,096 keys in float32, with 2 sequences and 8 heads of 128.
"""

from functools import partial

import torch
from comparison import medians, run_parts
from torch.nn.functional import scaled_dot_product_attention

import tilewise
from tilewise.cli.bench.report import duration, ratio

AXES = "BHSD"
ORDERS = "BHSD", "SBHD", "BHDS", "BSDH", "DSBH"


def stored(x, order):
    """The same tensor, with its axes in this order in memory."""
    return torch.empty_permuted(x.shape, [AXES.index(axis) for axis in order]).copy_(x)


def decoding():
    q, cache = torch.randn(2, 8, 1, 128), torch.randn(2, 2, 8, 4096, 128)
    for order in ORDERS:
        k, v = (stored(x, order) for x in cache)
        steps = (partial(f, q, k, v) for f in (tilewise.attention, scaled_dot_product_attention))
        ours, sdpa = medians(*steps, rounds=7)
        name = f"`({', '.join(order)})`"
        yield {"order in memory": name, "time": duration(ours), "vs SDPA": ratio(sdpa / ours)}


if __name__ == "__main__":
    run_parts(__doc__, decoding)
