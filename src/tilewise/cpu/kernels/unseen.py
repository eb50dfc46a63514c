"""A key or value that no row sees may hold anything, but its weight of 0 times a NaN is NaN."""

import math

from tilewise.cpu.kernels.panel import Panel, Range
from tilewise.cpu.kernels.rows import KeyRows, columns
from tilewise.cpu.kernels.rule import Renderer
from tilewise.cpu.kernels.rule_inputs import (
    INPUTS,
    key_inputs,
    row_inputs,
)
from tilewise.cpu.kernels.sweep import Chunk
from tilewise.cpu.kernels.tile_search import GRANULE
from tilewise.cpu.simd.control import Variable, loop, repeat_while, subroutine, when
from tilewise.cpu.simd.lanes import any_lane, set_bits, sum_each
from tilewise.cpu.simd.values import BOOL, Value, ceil_div, constant, fma
from tilewise.problem import visibility
from tilewise.rules import graph


def hide_unseen(panel: Panel, keys: KeyRows, chunk: Chunk) -> None:
    """Replace by zeros the `keys` that no row of the panel sees, unless they are finite anyway."""
    structure = panel.structure
    by_score = structure.has("bias") or (structure.rules and structure.rules.score is not None)
    if by_score or chunk.seen is None:
        _hide_by_scores(panel, keys, chunk.keys, chunk.origin)
        return
    for granule in loop(chunk.slots.start // GRANULE, ceil_div(chunk.slots.stop, GRANULE)):
        for place in set_bits(chunk.seen[granule] ^ (2**GRANULE - 1)):
            keys.hide(granule * GRANULE + place)


def _hide_by_scores(panel: Panel, keys: KeyRows, chunk: Range, origin: Value) -> None:
    """A score of -inf hides a pair too, so a key that is not finite has its scores computed."""
    structure = panel.structure
    with subroutine():
        for j in loop(*chunk):
            row, probe = keys[j - origin], Variable(constant(structure.vector, 0.0))
            for column, count in columns(keys.size, structure.lanes, unroll=1):
                probe.value = fma(row.load(column, count), 0.0, probe.value)
            with when(any_lane(probe.value != probe.value), rare=True), when(~_is_seen(panel, j)):
                keys.hide(j - origin)


def _is_seen(panel: Panel, j: Value) -> Value:
    structure, composed = panel.structure, panel.structure.composed
    visible = graph.all_of(composed.mask, composed.unhidden)
    if structure.rules is not None and structure.rules.score is not None:
        visible = graph.all_of(visible, graph.apply("ne", composed.score, -math.inf))
    renderer = Renderer(panel.task, [visible], (*INPUTS, graph.SCORE))
    row, seen = Variable(0), Variable(False, BOOL)
    with repeat_while(lambda: (row.value < panel.rows.stop) & ~seen.value):
        i = row.value
        with when(visibility.visible(j, panel.first.of(i), panel.last.of(i))):
            known = {**row_inputs(panel, i), **key_inputs(panel, j)}
            if "score" in visible.inputs:
                known[graph.SCORE] = _product(panel, i, j)
            (seen.value,) = renderer.evaluate(known)
        row.value = i + 1
    return seen.value


def _product(panel: Panel, row: Value, j: Value) -> Value:
    structure, keys = panel.structure, KeyRows(panel.task, "k", 1)
    keys.locate(j, j + 1, j)
    query, key, total = panel.row("q", row), keys[0], Variable(constant(structure.vector, 0.0))
    for column, count in columns(structure.head_size, structure.lanes, unroll=1):
        total.value = fma(query.load(column, count), key.load(column, count), total.value)
    return sum_each([total.value])[0] * panel.task.worker.real("scale")
