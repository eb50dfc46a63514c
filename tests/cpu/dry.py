"""Dry runs: what a call would launch, with nothing compiled and no array touched."""

from typing import NamedTuple

import numpy as np
import pytest

from tilewise.arrays import passes, plans, shortcut
from tilewise.arrays.numpy import NUMPY
from tilewise.cpu import launch, plan
from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.schedule import Schedule


class Planned(NamedTuple):
    kernel: launch.Kernel
    structure: Structure
    schedule: Schedule
    threads: int
    stops: list[int]  # the task numbers at which all threads return to Python


def dry_run(function, *arrays, threads=1, gradients=(), **options):
    """The launches of a public function by kernel name, and of a backward pass if `gradients`."""
    launches, build = {}, launch.Launch.__init__

    def record(self, kernel, structure, constants, placements, sequences, schedule):
        build(self, kernel, structure, constants, placements, sequences, schedule)
        launches[kernel.__name__] = Planned(kernel, structure, schedule, self._threads, self._stops)

    def differentiate(call, with_lse):
        saved = passes.forward(NUMPY, call, "all")
        passes.backward(NUMPY, call, saved, saved.out, saved.lse, gradients)
        return saved[:2]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plans, "_plans", {})
        patch.setattr(shortcut, "attend", lambda *call: None)
        patch.setattr(plan, "get_num_threads", lambda: threads)
        for module in plan, launch:
            patch.setattr(module, "compiled", lambda kernel, structure: launch.Compiled(None, 0))
        patch.setattr(launch.Launch, "__init__", record)
        patch.setattr(launch.Launch, "run", lambda self, addresses: None)
        if gradients:
            patch.setattr(type(NUMPY), "attend", staticmethod(differentiate))
        with np.errstate(all="ignore"):  # the host sums and casts results that nothing has written
            function(*arrays, **options)
    return launches
