"""A call's `mask_mod` and `score_mod`: their Triton functions, and the arguments of those."""

import functools
import math
from collections.abc import Sequence

import torch

from tilewise.gpu.chip import Chip
from tilewise.gpu.kernels.arguments import Captured, RuleFunctions, Strided
from tilewise.gpu.kernels.render import render
from tilewise.gpu.kernels.tables import BLOCK, LEVELS, table_levels
from tilewise.gpu.launch import Launch, LaunchSpec, Long
from tilewise.gpu.tiles import cdiv
from tilewise.problem.call import Call
from tilewise.rules import analysis, bounds, derivative, graph
from tilewise.rules.graph import COTANGENT, KV_IDX, Q_IDX, SCORE, B, H, Node
from tilewise.rules.rules import Rules
from tilewise.rules.tables import Table, level_start, table_length, tables_of

_PAIR = B, H, Q_IDX, KV_IDX  # as `scores.rule_indices` gives them
_TILE = B, H, bounds.Q_FIRST, bounds.Q_LAST, bounds.KV_FIRST, bounds.KV_LAST
_TABLE_DTYPES = {torch.bool: torch.int8, torch.int8: torch.int8, torch.int32: torch.int32}
_KEPT = 256  # rules; a program has a few


@functools.lru_cache(_KEPT)
def rule_functions(rules: Rules | None) -> RuleFunctions:
    functions = RuleFunctions()
    if rules is None:
        return functions
    names = _names(rules)
    if rules.mask is not None:
        functions = functions._replace(
            mask_mod=render([rules.mask, _fails(rules.mask)], _PAIR, names),
            tile_test=render(bounds.tile_test(rules.mask), _TILE, names),
            mask_by_head="h" in rules.mask.inputs,
        )
    if rules.score is not None:
        d_score = derivative.gradients(rules.score, COTANGENT, [SCORE])[SCORE]
        functions = functions._replace(
            score_mod=render([rules.score, _fails(rules.score)], (SCORE, *_PAIR), names),
            score_gradient=render([d_score], (COTANGENT, SCORE, *_PAIR), names),
        )
    return functions


@functools.lru_cache(_KEPT)
def with_array_gradients(rules: Rules, wanted: tuple[str, ...]) -> RuleFunctions:
    """For the gradients of the arrays `wanted`, flattened and laid end to end in that order."""
    assert rules.score is not None
    starts, start = {}, graph.constant(0)
    for name in wanted:
        ndim = next(array.ndim for array in rules.arrays if array.name == name)
        sizes = [graph.size(name, axis) for axis in range(ndim)]
        starts[name], start = (
            start,
            start + functools.reduce(Node.__mul__, sizes, graph.constant(1)),
        )
    reads = derivative.leaves(rules.score, wanted)[1:]
    roots: list[Node] = []
    for read, gradient in derivative.gradients(rules.score, COTANGENT, reads).items():
        roots += [graph.where(analysis.fails(read), -1, starts[read.key] + _flat(read)), gradient]
    function = render(roots, (COTANGENT, SCORE, *_PAIR), _names(rules))
    return rule_functions(rules)._replace(array_gradients=function)


@functools.lru_cache(_KEPT)
def scored_arrays(rules: Rules) -> frozenset[str]:
    """The arrays that can have a gradient other than zero."""
    reads = [] if rules.score is None else derivative.leaves(rules.score)[1:]
    return frozenset(read.key for read in reads)


@functools.lru_cache(_KEPT)
def gathers(rules: Rules) -> bool:
    """Whether the rules read an element for each pair, and not only for each query or key."""
    reads = [node for node in graph.walk(rules.mask, rules.score) if node.op == "read"]
    return any(analysis.level(read) in ("diagonal", "pair") for read in reads)


def captured_of(call: Call, chip: Chip) -> Captured | None:
    """What the rules of `call` read. This builds their tables, on the device."""
    rules, inputs = call.options.rules, call.inputs
    if rules is None:
        return None
    arrays = [inputs[array.name] for array in rules.arrays]
    arrays += [build_table(table, inputs[table.array], chip) for table in _tables(rules)]
    numbers = [
        Long(x) if kind == "int" else float(x)
        for x, kind in zip(call.options.numbers, rules.numbers, strict=True)
    ]
    return Captured(tuple(map(strided, arrays)) or None, tuple(numbers) or None)


def build_table(table: Table, array: torch.Tensor, chip: Chip) -> torch.Tensor:
    """What `Table.build` gives, in one or two launches where that would make dozens."""
    runs = array.detach().movedim(table.axis, -1).contiguous()
    *others, length = runs.shape
    dtype = (
        torch.float32 if runs.is_floating_point() else _TABLE_DTYPES.get(runs.dtype, torch.int64)
    )
    built = runs.new_zeros((*others, table_length(length)), dtype=dtype)
    pitch = length
    for level in range(0, length.bit_length(), LEVELS.value):
        programs = math.prod(others) * cdiv(length, BLOCK.value << level)
        pitches = Long(pitch), Long(built.shape[-1])
        fixed = pitches, Long(length), Long(level), table.greatest
        Launch(LaunchSpec(table_levels, (programs, 1, 1), fixed), (runs, built), chip)(runs, built)
        runs, pitch = built[..., level_start(length, level + LEVELS.value) :], built.shape[-1]
    return built.movedim(-1, table.axis)


def strided(x: torch.Tensor) -> Strided:
    return Strided(x, tuple(map(Long, x.shape or (1,))), tuple(map(Long, x.stride() or (0,))))


@functools.lru_cache(_KEPT)
def _tables(rules: Rules) -> list[Table]:
    return [] if rules.mask is None else tables_of(*bounds.tile_test(rules.mask))


def _names(rules: Rules) -> Sequence[str]:
    return [array.name for array in rules.arrays] + [table.name for table in _tables(rules)]


def _fails(root: Node) -> Node:
    return graph.any_of(*map(analysis.fails, filter(graph.can_fail, graph.walk(root))))


def _flat(read: Node) -> Node:
    """The element's place in the array, were that contiguous."""
    place = graph.constant(0)
    for axis, index in enumerate(read.args):
        size = graph.size(read.key, axis)
        place = place * size + graph.where(index < 0, index + size, index)
    return place
