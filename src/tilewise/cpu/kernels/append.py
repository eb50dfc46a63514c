"""The kernel that writes new keys and values into a cache.

An item's rows are new tokens here, and its keys the places that they go to.
"""

from tilewise.cpu.kernels.rows import Row, columns, page_runs, row_address
from tilewise.cpu.kernels.task import Task, Worker
from tilewise.cpu.simd.control import Variable, loop
from tilewise.cpu.simd.lanes import reduce
from tilewise.cpu.simd.memory import Index
from tilewise.cpu.simd.values import Type, Value, constant, maximum, where
from tilewise.problem import quantise
from tilewise.problem.dtypes import QUANTISED


def append(worker: Worker) -> None:
    for task in worker.tasks():
        item = task.item
        for first, count, page, row in page_runs(task, item.key_start, item.key_stop):
            for i in loop(0, count):
                for name in "kv" if task.structure.has("v_new") else "k":
                    source, token = task[f"{name}_new"], first - item.key_start + item.row_start + i
                    new = Row(source, source.address(task.kv_head, token))
                    _write(task, name, new, page, row + i)


def _write(task: Task, name: str, new: Row, page: Index, row: Value) -> None:
    structure = task.structure
    place = Row(task[name], row_address(task, name, page, row))
    limit = QUANTISED.get(place.array.dtype)
    scale = None if limit is None else _scale(task, name, new, page, row, limit)
    for column, count in columns(structure.size_of(name), structure.lanes, unroll=1):
        if place.array.dtype == new.array.dtype:
            place.store_raw(column, new.stored(column, count), count)
        elif scale is None:
            place.store(column, new.load(column, count), count)
        else:
            x = quantise.quantise(new.load(column, count), scale, limit, where)
            place.store(column, x, count)


def _scale(task: Task, name: str, new: Row, page: Index, row: Value, limit: float) -> Value:
    """The token's scale as it is stored, after filling it in if each token has its own."""
    structure, scales = task.structure, f"{name}_scale"
    if not structure.has(scales):
        return constant(structure.real, 1.0)
    place = Row(task[scales], row_address(task, scales, page, row))
    if scales in structure.written:
        # Compared as integers, magnitudes keep their order and a NaN is the largest.
        bits = Type("int", structure.real.bits)
        largest = Variable(constant(bits.times(structure.lanes), 0))
        for column, count in columns(structure.size_of(name), structure.lanes, unroll=1):
            largest.value = maximum(largest.value, abs(new.load(column, count)).view(bits))
        top = reduce(largest.value, maximum).view(structure.real)
        place.store(0, quantise.token_scale(top, limit), 1)
    return place.load(0, 1)[0]
