"""Results over a part of the keys, and how the parts of split keys are joined."""

import math
from collections.abc import Callable

from tilewise.cpu.kernels.matmul import Matrix
from tilewise.cpu.kernels.panel import Panel
from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.simd.control import Variable, loop, repeat_while, subroutine, when
from tilewise.cpu.simd.elementary import exp
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import Value, constant, fma, maximum, round_up, where
from tilewise.problem import softmax


class Partial:
    """A strip's result over some keys: `row_max`, `row_sum`, and a row of sums for each row."""

    def __init__(self, structure: Structure, pointer: Pointer) -> None:
        lanes = structure.lanes
        self.row_max, self.row_sum = pointer, pointer + lanes
        self.sums = Matrix(pointer + 2 * lanes, round_up(structure.partial_columns, lanes))


Step = Callable[[Value, Partial], object]  # of the strip at that row


def deliver(panel: Panel, fill: Step, finish: Step) -> None:
    """Write the task's results, a strip at a time: `fill` a `Partial`, then `finish` from it.

    Where the keys are split, the part that finishes last joins all of them, in their fixed order.
    """
    task, structure, item = panel.task, panel.structure, panel.task.item
    own = task.worker.allocate(structure.real, structure.partial_size)
    strips = panel.strip_count(panel.rows)

    def shared(strip: Value, part: Value) -> Pointer:
        first = item.partial * task.worker.launch.heads + task.kv_head * strips * item.parts
        offset: Value = (first + part * strips + strip // structure.lanes) * structure.partial_size
        return Pointer.at(task.worker.launch.partials, structure.real) + offset

    # A first round fills each strip, and in the last part to arrive a second round joins each.
    # They share a loop so that `finish` is traced only once.
    rounds, round = Variable(1), Variable(0)
    with repeat_while(lambda: round.value < rounds.value):
        filling, joining, split = round.value == 0, round.value == 1, item.parts > 1
        for strip in panel.strips(panel.rows):
            with when(filling):
                address = where(split, shared(strip, item.part).address, own.address)
                fill(strip, Partial(structure, Pointer.at(address, structure.real)))
            with when(joining), subroutine():
                _join(panel, strip, Partial(structure, own), shared)
            with when(joining | ~split), subroutine():
                finish(strip, Partial(structure, own))
        with when(filling & split):
            arrived = task.progress(task.identity(task.item_index - item.part)).arrived
            with when(arrived.increment() == item.parts - 1):
                rounds.value = 2
        round.value += 1


def _join(
    panel: Panel, strip: Value, total: Partial, part: Callable[[Value, Value], Pointer]
) -> None:
    structure, lanes, factors = panel.structure, panel.structure.lanes, panel.factors
    total.row_max.store(constant(structure.vector, -math.inf))
    total.row_sum.store(constant(structure.vector, 0.0))
    for i in loop(0, panel.task.item.parts):
        other = Partial(structure, part(strip, i))
        row_max, row_sum, factors[0], factors[lanes] = add_partials(
            *(x.load(lanes) for x in (total.row_max, total.row_sum, other.row_max, other.row_sum))
        )
        total.row_max[0], total.row_sum[0] = row_max, row_sum
        for row in loop(0, panel.rows_of(strip)):
            for column in loop(0, structure.partial_columns, lanes):
                old = where(i == 0, 0.0, total.sums.at(row, column).load(lanes) * factors[row])
                new = other.sums.at(row, column).load(lanes)
                total.sums.at(row, column).store(fma(new, factors[lanes + row], old))


def add_partials(
    row_max: Value, row_sum: Value, other_max: Value, other_sum: Value | float
) -> tuple[Value, Value, Value, Value]:
    """Two partial results as one: (row_max, row_sum, the factor for the sums of each)."""
    row_max, base, rescale = softmax.advance(row_max, other_max, maximum, where, exp)
    weight = exp(other_max - base)
    return row_max, row_sum * rescale + weight * other_sum, rescale, weight
