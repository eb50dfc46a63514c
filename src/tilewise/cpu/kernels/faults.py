"""Reporting an index outside an array, or a division by zero, if it is met for a pair that counts.

The code that evaluates rules only notes that something has failed, perhaps for a hidden pair. Then,
and only then, the pairs are searched for one that counts.
"""

from collections.abc import Iterable

from tilewise.cpu.kernels.hoisting import Hoisted
from tilewise.cpu.kernels.panel import Range
from tilewise.cpu.kernels.rule import Renderer
from tilewise.cpu.kernels.rule_inputs import INPUTS, before, key_inputs, row_inputs
from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.kernels.task import Task
from tilewise.cpu.simd.control import loop, subroutine, when
from tilewise.cpu.simd.lanes import any_lane, reduce
from tilewise.cpu.simd.values import I64, Value, maximum, where
from tilewise.rules import graph
from tilewise.rules.graph import Node


def fault_codes(structure: Structure, by_score: bool) -> list[Node]:
    """A node that is 1 + the place of the first fallible node that counts as failed, or else 0.

    It covers the failures that depend on the score, or the others. Without any, there is no node.
    """
    code = nothing = graph.constant(0.0)
    for place, fault in reversed(list(enumerate(structure.composed.faults))):
        if ("score" in fault.inputs) == by_score:
            code = graph.where(fault, place + 1.0, code)
    return [] if code is nothing else [code]


def report(task: Task, codes: Iterable[Value], counts: Value) -> None:
    """`codes` are the values of `fault_codes`, of which the lanes in `counts` matter."""
    for code in codes:
        with when(any_lane(counts & (code != 0.0)), rare=True):
            task.worker.report_fault(reduce(where(counts, code, 0.0), maximum)[0].to(I64) - 1)


def check(hoisted: Hoisted, keys: Range) -> None:
    """Search the rows' pairs with these keys, if anything has failed since `Hoisted.enter`."""
    panel, lanes = hoisted.panel, hoisted.panel.structure.lanes
    if roots := fault_codes(panel.structure, by_score=False):
        with when(hoisted.suspect[0] != 0, rare=True), subroutine():
            renderer = Renderer(panel.task, roots, INPUTS)
            for row in loop(*panel.rows):
                seen = panel.seen_by_any(Range(row, row + 1)).clip(keys)
                of_row = row_inputs(panel, row)
                for key in loop(*seen, lanes):
                    codes = renderer.evaluate({**of_row, **key_inputs(panel, key, lanes)}, lanes)
                    report(panel.task, codes, before(key, seen.stop, lanes))
