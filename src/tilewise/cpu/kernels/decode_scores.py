"""From dot products to scores in the decode kernel, where keys lie along the lanes."""

import math

from tilewise.cpu.kernels import faults
from tilewise.cpu.kernels.hoisting import Buffer, Hoisted
from tilewise.cpu.kernels.panel import Panel, Range
from tilewise.cpu.kernels.rows import blank
from tilewise.cpu.kernels.rule_inputs import (
    before,
)
from tilewise.cpu.kernels.stream import Stream
from tilewise.cpu.kernels.tile_search import TileSearch, bounded_roots
from tilewise.cpu.simd.control import Variable, loop, subroutine
from tilewise.cpu.simd.lanes import any_lane, lane_numbers
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import I32, I64, Value, constant, maximum, minimum, where
from tilewise.problem import visibility
from tilewise.rules import graph


class RowRules:
    """Softcap, ALiBi, the bias, the mask and the user's rules, as one graph."""

    def __init__(self, panel: Panel, stream: Stream) -> None:
        self._panel, self._stream = panel, stream
        structure, composed = panel.structure, panel.structure.composed
        self._visible = graph.all_of(composed.mask, composed.unhidden)
        self._masks = self._visible is not graph.constant(True)
        self._roots = [composed.score, *faults.fault_codes(structure, by_score=True)]
        self._hoisted = Hoisted(
            panel, [*self._roots, self._visible], 0, bounded_roots(structure.rules)
        )
        self._search = TileSearch(self._hoisted) if structure.searches else None
        self._shown = Buffer(panel, self._visible, stream.height * stream.tile)  # by row and key
        self._seen = Buffer(panel, self._visible, stream.tile)  # by any row

    def may_see(self, keys: Range) -> Value | bool:
        """False only if `mask_mod` hides all of these keys. Its cost does not grow with them."""
        return True if self._search is None else self._search.may_see(keys)

    def any_visible(self, keys: Range) -> Value | bool:
        """Whether any row may see any key of the tile."""
        panel, lanes = self._panel, self._panel.structure.lanes
        self._hoisted.enter(keys.start, keys)
        if not self._masks:
            return True
        result = panel.task.worker.allocate(I64, 1)
        with subroutine():
            rule = self._hoisted.along_keys([self._visible], lanes)
            seen = Variable(lane_numbers(I32, lanes) < 0)
            for row in loop(*panel.rows):
                of_row = rule.of_row(row)
                for key in loop(*keys, lanes):
                    active = before(key, keys.stop, lanes)
                    (shown,) = rule.evaluate(row, key, of_row | rule.of_keys(key), active)
                    self._shown.store(row * self._stream.tile + (key - keys.start), shown)
                    seen.value |= shown & active
            result[0] = any_lane(seen.value).to(I64)
        return result[0] != 0

    def apply(self, row: Value, slot: Value, keys: Range) -> tuple[Pointer, Value]:
        """(a row's scores, in the place of its products; each lane's largest score)."""
        panel, structure, stream = self._panel, self._panel.structure, self._stream
        lanes, scale = structure.lanes, panel.task.worker.real("scale")
        rule = self._hoisted.along_keys(self._roots, lanes, given=[graph.SCORE])
        of_row, scores = rule.of_row(row), stream.scores.at(row)
        first, last = panel.first.pointer[row], minimum(panel.last.of(row), keys.stop).to(I32)
        top = Variable(constant(structure.vector, -math.inf))
        for rank in loop(0, keys.count, lanes):
            key, product = keys.start + rank, (scores + rank).load(lanes) * scale
            if stream.keys.scales is not None:
                product *= (stream.keys.scales + slot + rank).load(lanes)
            visible = visibility.visible(lane_numbers(I32, lanes) + key.to(I32), first, last)
            if self._masks:
                visible &= self._shown.load(row * stream.tile + rank, lanes)
            known = {**of_row, **rule.of_keys(key), graph.SCORE: product}
            score, *codes = rule.evaluate(row, key, known, visible)
            faults.report(panel.task, codes, visible)
            scores[rank] = score = where(visible, score, -math.inf)
            top.value = maximum(top.value, score)
            if structure.hides_pairs:
                earlier = (row > 0) & self._seen.load(rank, lanes)
                self._seen.store(rank, earlier | (score != -math.inf))
        return scores, top.value

    def hide_unseen_values(self, slot: Value, keys: Range) -> None:
        """Replace by zeros each value that no row sees, since 0 * NaN is NaN."""
        structure, lanes = self._panel.structure, self._panel.structure.lanes
        if structure.hides_pairs:
            for rank in loop(0, keys.count, lanes):
                kept = self._seen.load(rank, lanes) | ~before(rank, keys.count, lanes)
                addresses = self._stream.values.addresses + slot + rank
                addresses.store(where(kept, addresses.load(lanes), blank()))

    def check(self, keys: Range) -> None:
        """After a tile, report an operation that has failed for a pair that counts."""
        faults.check(self._hoisted, keys)
