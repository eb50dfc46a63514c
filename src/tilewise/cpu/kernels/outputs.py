"""From a strip's sums over all keys to the outputs: add the sink, normalise, round."""

from tilewise.cpu.kernels.panel import Panel
from tilewise.cpu.kernels.partials import Partial, add_partials
from tilewise.cpu.kernels.rows import columns
from tilewise.cpu.simd.control import loop, when
from tilewise.cpu.simd.elementary import log
from tilewise.cpu.simd.values import Value, where
from tilewise.problem import softmax


def write_outputs(panel: Panel, strip: Value, partial: Partial) -> None:
    """It leaves the factor that normalises each row in `panel.factors`."""
    task, structure, lanes = panel.task, panel.structure, panel.structure.lanes
    row_max, row_sum = partial.row_max.load(lanes), partial.row_sum.load(lanes)
    gain, largest = task.worker.real("dropout_gain"), row_max
    if structure.has("sinks"):
        row_max, row_sum, rescale, _ = add_partials(
            row_max, row_sum, panel.gather("sinks", strip), 1.0
        )
        gain *= rescale
    factor, lse = softmax.normalise(row_max, row_sum, where, log)
    panel.factors.store(factor * gain)
    for name in ("out", "unrounded"):
        if name == "out" or task["out"].element != structure.real:
            with when(task[name].given):
                for lane in loop(0, panel.rows_of(strip)):
                    row, factor = panel.row(name, strip + lane), panel.factors[lane]
                    for column, count in columns(structure.value_size, lanes):
                        row.store(column, partial.sums.at(lane, column).load(lanes) * factor, count)
    for name, x in {"lse": lse, "row_max": row_max, "row_sum": row_sum, "max": largest}.items():
        with when(task[name].given):
            panel.scatter(name, strip, x)
