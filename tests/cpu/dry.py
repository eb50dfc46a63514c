"""Dry runs: what a call would launch, with no kernel compiled and no array touched."""

import ctypes
from typing import NamedTuple

import numpy as np
import pytest

from tilewise.arrays import passes, plans
from tilewise.arrays.numpy import NUMPY
from tilewise.cpu import launch, threads
from tilewise.cpu.compiler import Compiled
from tilewise.cpu.kernels.records import COUNTERS, BiasOrder, Constants, Item, Launch, words
from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.kernels.task import Kernel

HANDOVER_COST = threads.OPENMP_HANDOVER_COST


class Planned(NamedTuple):
    kernel: Kernel
    structure: Structure
    items: Item  # of columns, in the order in which they are handed out, which `previous` follows
    order: np.ndarray  # the place of each of those in the table of items
    bias_order: BiasOrder | None  # of columns, by each task's identity
    heads: int  # the tasks of each item
    threads: int
    stops: list[int]  # the task numbers at which all threads return to Python


def table(address, rows, columns):
    memory = (ctypes.c_int64 * (rows * columns)).from_address(address)
    return np.array(memory).reshape(rows, columns)


def dry_run(function, *arrays, threads=1, gradients=(), **options):
    """The launches of a public function by kernel name, and of a backward pass if `gradients`."""
    planned, stops = {}, {}

    def compiled(kernel, structure):
        def run(address):
            record = Launch(*table(address + 8 * COUNTERS, 1, words(Launch))[0].tolist())
            stops.setdefault(kernel, []).append(record.stop)
            workspace = Constants(*table(record.constants, 1, words(Constants))[0].tolist()).report
            following = workspace + 8 * (record.following + COUNTERS)
            if not record.following or table(following, 1, 1).item() != record.kernel:
                planned[kernel.__name__] = _planned(kernel, structure, record, stops.pop(kernel))

        return Compiled(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(run), 0)

    def differentiate(call, keep):
        saved = passes.forward(NUMPY, call, "all")
        upstream = {name: saved[name] for name in ("row_max", "row_sum")}
        upstream |= {"unrounded": saved.get("unrounded", saved["out"])}
        upstream |= {"d_out": saved["out"], "d_lse": saved["lse"]}
        passes.backward(NUMPY, call, upstream, gradients)
        return saved

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plans, "_plans", {})
        patch.setattr(launch, "current_team", lambda: _Team(threads, HANDOVER_COST))
        patch.setattr(launch, "compiled", compiled)
        if gradients:
            patch.setattr(type(NUMPY), "attend", staticmethod(differentiate))
        with np.errstate(all="ignore"):  # the host sums and casts results that nothing has written
            function(*arrays, **options)
    return planned


class _Team(threads.Team):
    def run(self, function, argument, threads):
        function(argument)


def _planned(kernel, structure, last, stops):
    count = last.stop // last.heads
    order = table(last.order, count, 1)[:, 0]
    items = Item(*table(last.items, count, words(Item))[order].T)
    items = items._replace(previous=np.argsort(order)[items.previous.clip(0, count - 1)])
    bias_order = last.bias_order and BiasOrder(*table(last.bias_order, last.stop, 2).T)
    sizes = last.heads, last.threads, stops
    return Planned(kernel, structure, items, order, bias_order or None, *sizes)
