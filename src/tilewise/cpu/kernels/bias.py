"""A bias and a mask, read as one bias with -inf for each hidden pair."""

import math

from tilewise.cpu.kernels.matmul import Matrix
from tilewise.cpu.kernels.panel import Panel, Range
from tilewise.cpu.kernels.rows import KeyRows, Row, columns, runs
from tilewise.cpu.kernels.task import Operand
from tilewise.cpu.simd.control import Variable, loop, repeat_while, subroutine, when
from tilewise.cpu.simd.lanes import bitmask, transpose
from tilewise.cpu.simd.memory import Index, Pointer
from tilewise.cpu.simd.values import (
    BOOL,
    I64,
    Value,
    constant,
    fma,
    where,
)
from tilewise.problem import visibility


def load_bias(panel: Panel, row: Index, keys: Range, to: Pointer) -> None:
    """One row's, with the keys along the lanes."""
    sources, lanes = _sources(panel, row, keys.start), panel.structure.lanes
    for key, count in runs(keys.count, lanes):
        to[key] = _bias(sources, key, count, lanes)


def load_transposed_bias(panel: Panel, strip: Value, keys: Range, to: Matrix) -> None:
    """A strip's, as a vector for each key."""
    lanes = panel.structure.lanes
    head, query = panel.head[strip].to(I64), panel.query[strip].to(I64)
    starts = [(array, panel.task.worker.allocate(I64, lanes)) for array in _arrays(panel)]
    for array, addresses in starts:
        addresses.store(array.address(head, query, keys.start))
    with subroutine():
        for key, count in runs(keys.count, lanes):
            sources = ([Row(array, at[lane]) for array, at in starts] for lane in range(lanes))
            rows = [_bias(row, key, count, lanes) for row in sources]
            for i, x in enumerate(transpose(rows)):
                to[key, 0].at(i).store(x)


def hide_unseen(panel: Panel, keys: KeyRows, chunk: Range, origin: Value) -> None:
    """Blank each of `keys` that is not finite and that no row sees, since 0 * NaN is NaN."""
    structure = panel.structure
    with subroutine():
        for j in loop(*chunk):
            row, probe = keys[j - origin], Variable(constant(structure.vector, 0.0))
            for column, count in columns(keys.size, structure.lanes, unroll=1):
                probe.value = fma(row.load(column, count), 0.0, probe.value)
            with when(bitmask(probe.value != probe.value) != 0), when(~_is_seen(panel, j)):
                keys.hide(j - origin)


def _is_seen(panel: Panel, j: Value) -> Value:
    row, seen = Variable(0), Variable(False, BOOL)
    with repeat_while(lambda: (row.value < panel.rows.stop) & ~seen.value):
        i = row.value
        bias = _bias(_sources(panel, i, j), 0, None, 1)[0]
        inside: Value = visibility.visible(j, panel.first.of(i), panel.last.of(i))
        seen.value = inside & (bias != -math.inf)
        row.value = i + 1
    return seen.value


def _arrays(panel: Panel) -> list[Operand]:
    return [panel.task[name] for name in ("bias", "mask") if panel.structure.has(name)]


def _sources(panel: Panel, row: Index, key: Value) -> list[Row]:
    return [panel.row(array.name, row, key) for array in _arrays(panel)]


def _bias(sources: list[Row], key: Index, count: Value | None, lanes: int) -> Value:
    bias = constant(sources[0].array.structure.real.times(lanes), 0.0)
    for row in sources:
        if row.array.dtype == "bool":
            bias = where(row.stored(key, count, lanes) != 0, bias, -math.inf)
        else:
            bias = row.load(key, count, lanes)
    return bias
