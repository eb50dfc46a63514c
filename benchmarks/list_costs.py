"""What it costs on the CPU that a decoding step's keys are selected, and not contiguous.

    python benchmarks/list_costs.py [--only PART ...] [--save FILE]

Each of the bench's `selected-decode*` workloads takes turns with a step over as many contiguous
keys of the same cache. Every call reads other keys, so that they come from memory.
"""

from dataclasses import replace
from functools import partial
from itertools import cycle

from comparison import compared, medians, run_parts

import tilewise
from tilewise.cli.bench import suites
from tilewise.cli.bench.frameworks import Torch
from tilewise.cli.bench.inputs import Inputs

ROUNDS = 60


def in_turn(calls):
    calls = cycle(calls)
    return lambda: next(calls)()


def compare(w):
    inputs, put = Inputs(w), Torch().put
    q, k, v = map(put, inputs.operands.values())
    attend = partial(tilewise.cached_attention, q)
    lists = [put(inputs.with_new_lists().key_indices) for _ in range(ROUNDS)]
    selected = (
        partial(attend, k, v, w.keys, key_indices=x, key_block=w.key_block or 1) for x in lists
    )
    parts = zip(k.split(w.listed, 2), v.split(w.listed, 2), strict=True)
    contiguous = (partial(attend, *part, w.listed) for part in parts)
    seconds = medians(in_turn([*selected]), in_turn([*contiguous]), rounds=ROUNDS)
    return compared(f"{w.name}, {w.dtype}", seconds[0], "contiguous keys", seconds[1])


def decoding():
    for dtype in "float32", "bfloat16":
        yield from (compare(replace(w, dtype=dtype)) for w in suites.SELECTED if w.cached)


if __name__ == "__main__":
    run_parts(__doc__, decoding)
