"""The programs that are stored in the folders beside this file, one folder for each format.

Users keep programs that `torch.export` saved, so a stored file is never made again. When the
operators gain an argument, add programs that use it, and save them into a new folder with the
oldest torch that tilewise supports:

    python -m tests.arrays.exported.programs tests/arrays/exported/v3 NAME ...

`v1` holds the operators' first arguments, and `v2` adds rules and the largest score.
"""

import sys
from pathlib import Path

import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import tilewise
from tests.arrays.samples import D, qkv, randn, ruled
from tilewise.torch import scaled_dot_product_attention

DENSE = {"causal": True, "window": 4, "scale": 0.3, "softcap": 5.0, "k_offset": 1}
DROPOUT = {"layout": "bshd", "dropout": 0.25, "seed": 7, "window": (2, 1), "check_finite": True}


def dense(q, k, v, mask, bias, sinks, slopes, stops):
    scores = {"mask": mask, "bias": bias, "sinks": sinks, "alibi_slopes": slopes}
    ranges = {"q_range": (1, None), "k_range": (0, stops), "q_offset": 3}
    return tilewise.attention(q, k, v, return_lse=True, **DENSE, **scores, **ranges)


def dense_inputs():
    qkv = randn(2, 4, 5, D), randn(2, 2, 7, D), randn(2, 2, 7, D)
    return *qkv, randn(5, 7) > -1, randn(4, 5, 7), randn(4), randn(4), torch.tensor([7, 5])


def dropout(q, k, v):
    return tilewise.attention(q, k, v, backend="cpu", **DROPOUT)


def drop_in(q, k, v):
    return scaled_dot_product_attention(q, k, v, is_causal=True)


def square_inputs():
    return tuple(randn(2, 6, 6, D) for _ in "qkv")


def packed(q, k, v, q_offsets, k_offsets):
    return tilewise.varlen_attention(q, k, v, q_offsets, k_offsets, causal=True)


def packed_inputs(extra=0):
    rows = randn(5 + extra, 2, D), randn(9 + extra, 1, D), randn(9 + extra, 1, D)
    offsets = [0, 2, 5 + extra], [0, 4, 9 + extra]
    return *rows, *(torch.tensor(x, dtype=torch.int32) for x in offsets)


def paged(q, k_cache, v_cache, k_new, v_new, lengths, table):
    new = {"k_new": k_new, "v_new": v_new, "block_table": table}
    return tilewise.cached_attention(q, k_cache, v_cache, lengths, **new)


def paged_inputs():
    caches, new = ([randn(*shape, D) for _ in "kv"] for shape in ((4, 1, 4), (2, 1, 2)))
    return randn(2, 2, 2, D), *caches, *new, torch.tensor([3, 1]), torch.tensor([[2, 0], [3, 1]])


def quantised(q, k_cache, v_cache, k_scale, v_scale):
    return tilewise.cached_attention(q, k_cache, v_cache, 5, k_scale=k_scale, v_scale=v_scale)


def quantised_inputs():
    caches = [torch.randint(-127, 128, (2, 1, 7, D), dtype=torch.int8) for _ in "kv"]
    return randn(2, 2, 1, D).float(), *caches, torch.rand(2, 1, 7) / 64, torch.tensor([0.02])


def gradients(q, k, v, sinks, d_out, d_lse):
    inputs = [x.detach().requires_grad_() for x in (q, k, v, sinks)]
    results = tilewise.attention(*inputs[:3], sinks=inputs[3], causal=True, return_lse=True)
    return torch.autograd.grad(results, inputs, (d_out, d_lse))


def gradients_inputs():
    return randn(2, 5, D), randn(1, 7, D), randn(1, 7, D), randn(2), randn(2, 5, D), randn(2, 5)


def rules(q, k, v, table, document):
    return ruled(q, k, v, table, document, return_max=True)


def rules_gradients(q, k, v, table, document):
    table = table.detach().requires_grad_()
    return torch.autograd.grad(ruled(q, k, v, table, document).sin().sum(), table)


def rules_inputs():
    document = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [0, 0, 1, 1, 1, 2, 2]])
    return *qkv(2), randn(2, 7), document


def largest(q, k_cache, v_cache, k_new, v_new, lengths, table):
    new = {"k_new": k_new, "v_new": v_new, "block_table": table, "check_slots": False}
    return tilewise.cached_attention(q, k_cache, v_cache, lengths, **new, return_max=True)


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def save(folder, names):
    def export(name, function, inputs, dynamic=None, functional=False):
        if name not in names:
            return
        program = torch.export.export(Program(function), inputs, dynamic_shapes=dynamic)
        program = program.run_decompositions() if functional else program
        program.example_inputs = None
        for node in program.graph.nodes:  # these hold the paths of the machine that saves them
            for key in ("stack_trace", "from_node"):
                node.meta.pop(key, None)
        torch.export.save(program, folder / f"{name}.pt2")

    export("dense", dense, dense_inputs())
    export("dropout", dropout, square_inputs())
    export("drop_in", drop_in, square_inputs())
    export("packed", packed, packed_inputs(), [(*[{0: Dim.DYNAMIC}] * 3, None, None)])
    export("paged", paged, paged_inputs())
    export("paged_functional", paged, paged_inputs(), functional=True)
    export("quantised", quantised, quantised_inputs())
    export("rules", rules, rules_inputs())
    export("largest", largest, paged_inputs())
    for function, inputs in (gradients, gradients_inputs()), (rules_gradients, rules_inputs()):
        export(function.__name__, make_fx(function, tracing_mode="fake")(*inputs), inputs)


if __name__ == "__main__":
    save(Path(sys.argv[1]), sys.argv[2:])
