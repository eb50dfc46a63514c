"""Packed documents: the arrays of a dense call in the form that `varlen_attention` takes."""

from typing import Any

from torch import Tensor

from tilewise.arrays.accept import host_index
from tilewise.distributed.partial import PER_HEAD, Local
from tilewise.problem.call import Arrays
from tilewise.problem.sequences import Integers, check_offsets
from tilewise.problem.shapes import Problem
from tilewise.rules.trace import Rule


def host_offsets(cu_seqlens: Any) -> Integers:
    on_host = cu_seqlens.detach().cpu() if isinstance(cu_seqlens, Tensor) else cu_seqlens
    offsets: Integers = host_index("cu_seqlens", on_host)
    if isinstance(offsets, int) or offsets.ndim != 1 or not offsets.size:
        raise ValueError(f"cu_seqlens must list n + 1 offsets, got {cu_seqlens!r}")
    return offsets


def check_lengths(cu_seqlens: Integers, q_len: int, k_len: int) -> None:
    if q_len != k_len:
        raise ValueError(f"with cu_seqlens, q and k must be equally long, got {q_len} and {k_len}")
    check_offsets("cu_seqlens", cu_seqlens, "the sequence", q_len)


def pack(local: Local, problem: Problem) -> Local:
    """q, k and v as `(S, heads, D)`. Batch entries share the documents, so they become heads."""
    packed = {}
    for name in "qkv":
        x = local.inputs[name]
        x = x.expand(*problem.batch, *x.shape[-3:])
        packed[name] = x.movedim(local.axis, 0).flatten(1, -2)
    for name in PER_HEAD:
        if (x := local.inputs.get(name)) is not None:
            packed[name] = x.expand(*problem.batch, problem.q_heads).flatten()
    options = local.options._replace(kind="packed", layout="bshd")
    return Local(options, local.inputs | packed)


def with_own_heads(mask_mod: Rule, score_mod: Rule, heads: int) -> tuple[Rule, Rule]:
    """Wrap the rules so that they see the user's `b` and `h` after `pack` has merged the two."""

    def renumbered(rule: Rule) -> Rule:
        if not callable(rule):
            return rule
        return lambda *x: rule(*x[:-3], x[-3] % max(heads, 1), *x[-2:])

    return renumbered(mask_mod), renumbered(score_mod)


def unpack(outputs: Arrays, problem: Problem) -> Arrays:
    heads, axis = (*problem.batch, problem.q_heads), -1 if problem.options.layout == "bhsd" else -2
    return {
        name: x.unflatten(1, heads).movedim(0, axis - (name == "out"))
        for name, x in outputs.items()
    }
