"""The values of a rule's inputs, for a row of a panel and for keys."""

from tilewise.cpu.kernels.key_list import key_at
from tilewise.cpu.kernels.panel import Panel
from tilewise.cpu.kernels.rule import Known
from tilewise.cpu.kernels.rule_arrays import Ramp
from tilewise.cpu.simd.lanes import lane_numbers
from tilewise.cpu.simd.memory import Index
from tilewise.cpu.simd.values import I32, Value, minimum
from tilewise.rules.graph import COLUMN, KV_IDX, Q_IDX, ROW, H, Node

ROW_INPUTS, KEY_INPUTS = (H, Q_IDX, ROW), (KV_IDX, COLUMN)
INPUTS = ROW_INPUTS + KEY_INPUTS


def row_inputs(panel: Panel, row: Index) -> dict[Node, Value]:
    query = panel.query.of(row)
    return {H: panel.head.of(row), ROW: query, Q_IDX: query + panel.task.sequence.q_offset}


def key_inputs(panel: Panel, key: Value, lanes: int = 0) -> Known:
    """With `lanes`, of so many keys from `key` on."""
    scattered = panel.structure.selects
    column = key_at(panel.task, key, lanes if scattered else 0)
    inputs = {COLUMN: column, KV_IDX: column + panel.task.sequence.k_offset}
    return {node: Ramp(x, lanes) if lanes and not scattered else x for node, x in inputs.items()}


def before(key: Value, stop: Value, lanes: int) -> Value:
    """Which lanes of the vector of keys from `key` lie before `stop`."""
    return lane_numbers(I32, lanes) < minimum(stop - key, lanes).to(I32)
