"""The launch that summarises a mask (see `kernels.masks`)."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tilewise.cpu.kernels.masks import BAND, summarise
from tilewise.cpu.kernels.records import Item
from tilewise.cpu.kernels.structure import Storage
from tilewise.cpu.operands import Operands
from tilewise.cpu.schedule import Schedule, table
from tilewise.cpu.simd.memory import CACHE_LINE
from tilewise.cpu.simd.values import ceil_div, round_up
from tilewise.problem.shapes import Strides

TASK_BYTES = 2**18  # of the mask


class MaskSummary:
    """Adds the array "summary" to `operands`. It broadcasts along every axis that the mask does."""

    def __init__(self, operands: Operands, threads: int) -> None:
        problem, mask = operands.problem, operands.strides["mask"]
        sizes = (*problem.batch, problem.q_heads, problem.q_len, problem.k_len)
        varies = [stride != 0 for stride in (*mask.batch, *mask[1:])]
        *batch, heads, queries, keys = (
            n if vary else min(n, 1) for n, vary in zip(sizes, varies, strict=True)
        )
        if not mask.column and not operands.storages["mask"].contiguous:
            keys = CACHE_LINE  # a whole vector, which is read for every key
        shape = (*batch, heads, ceil_div(queries, BAND), round_up(keys, CACHE_LINE))
        steps = [math.prod(shape[axis + 1 :]) * vary for axis, vary in enumerate(varies)]
        operands.place(Storage("summary", "uint8", True), Strides(tuple(steps[:-3]), *steps[-3:]))
        self._bytes = math.prod(shape) + CACHE_LINE

        everyone = np.arange(len(operands.sequences)).reshape(problem.batch)
        distinct = everyone[tuple(slice(n) for n in batch)].ravel()
        rows = round_up(ceil_div(TASK_BYTES, keys + 1), BAND)
        sequence, start = (
            x.ravel() for x in np.meshgrid(distinct, np.arange(0, queries, rows), indexing="ij")
        )
        stop = np.minimum(start + rows, queries)
        schedule = Schedule(
            table(Item(sequence, start, stop, 0, keys), len(start)), (stop - start) * keys // 4
        )
        arrays = tuple(operands.storages[name] for name in ("mask", "summary"))
        structure = replace(
            operands.structure(),
            dtype="float32",
            head_size=1,
            value_size=1,
            softcap=False,
            paged=False,
            arrays=arrays,
        )
        self._launch = operands.launch(summarise, structure, schedule, threads, heads)

    def of(self, mask_address: int) -> np.ndarray[Any, Any]:
        summary = np.empty(self._bytes, np.uint8)
        self._launch.run((mask_address, summary.ctypes.data))
        return summary
