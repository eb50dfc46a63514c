"""From a call to a checked problem and a back end's plan for it, remembered for the next call."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from tilewise.arrays.accept import host_index
from tilewise.arrays.framework import Eager, Framework
from tilewise.problem.backend import Plan
from tilewise.problem.call import Call, Indices, Inputs
from tilewise.problem.dtypes import accumulator
from tilewise.problem.shapes import Problem, Shape, Spec, argument, check_shapes

MAX_PLANS = 128  # the shapes of a model's layers, many times over
NO_INDICES = Indices()


class Prepared(NamedTuple):
    problem: Problem
    plan: Plan
    out_shape: Shape
    dtype: str
    accumulator: str


_plans: dict[Hashable, Prepared] = {}


def prepare(framework: Eager, call: Call) -> tuple[Prepared, Call]:
    """The plan for `call`, and the call with its indices in the form that plans take."""
    options, inputs, indices = call
    index_key: Hashable = None
    if indices is not NO_INDICES:
        indices, index_key = _settle(framework, call)
        call = Call(options, inputs, indices)
    key = (options, framework.signature(inputs), index_key)
    prepared = _plans.get(key)
    if prepared is None:
        prepared = _build(framework, call)
        if len(_plans) >= MAX_PLANS:
            _plans.clear()  # atomic, unlike an eviction, and a plan is quick to build again
        _plans[key] = prepared
    return prepared, call


def describe(framework: Framework, call: Call) -> Problem:
    """Check the shapes and dtypes of `call`, whose arrays need have no contents."""
    specs = {}
    for name, x in zip(Inputs._fields + Indices._fields, call.inputs + call.indices, strict=True):
        if framework.owns(x):
            specs[name] = framework.spec(x)
        elif x is not None:
            specs[name] = Spec(getattr(x, "shape", ()), "int64")
    return check_shapes(call.options, specs)


def check_devices(framework: Eager, call: Call) -> str:
    """The device that all the arrays of `call` are on."""
    device = framework.device(call.inputs.q)
    for name, x in zip(Inputs._fields + Indices._fields, call.inputs + call.indices, strict=True):
        if framework.owns(x) and framework.device(x) != device:
            shown = argument(name, call.options.kind)
            raise ValueError(f"{shown} must be on {device} like q, got {framework.device(x)}")
    return device


def _settle(framework: Eager, call: Call) -> tuple[Indices, Hashable]:
    """Copy the indices that lie on the host. Their contents are part of the plan's key."""
    settled: list[Any] = []
    key: list[Hashable] = []
    for name, x in zip(Indices._fields, call.indices, strict=True):
        if x is None:
            key.append(None)
        elif framework.owns(x) and framework.device(x) != "cpu":
            key.append((x.shape, x.stride(), x.dtype, x.device))
        else:
            x = host_index(name, framework.numpy(x) if framework.owns(x) else x)
            contents = None if name == "block_table" or type(x) is int else x.tobytes()
            key.append(x if type(x) is int else (np.shape(x), contents))
        settled.append(x)
    return Indices(*settled), tuple(key)


def _build(framework: Eager, call: Call) -> Prepared:
    problem = describe(framework, call)
    device = check_devices(framework, call)
    backend = call.options.backend or {"cpu": "cpu", "cuda": "triton"}.get(device.split(":")[0])
    plan: Plan
    if backend == "triton" and framework.name == "torch":
        from tilewise.gpu.plan import GpuPlan

        plan = GpuPlan(problem, call, framework)
    elif backend == "cpu" and device == "cpu":
        from tilewise.cpu.plan import CpuPlan

        plan = CpuPlan(problem, call, framework)
    else:
        raise ValueError(
            f"backend={call.options.backend!r} cannot run {framework.name} arrays on {device}: "
            "'cpu' takes arrays on the CPU, and 'triton' takes torch tensors on a CUDA device"
        )
    return Prepared(problem, plan, problem.out_shape, problem.dtype, accumulator(problem.dtype))
