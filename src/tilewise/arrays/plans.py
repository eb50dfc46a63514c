"""From a call to a checked problem and a back end's plan for it, remembered for the next call."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from tilewise.arrays.accept import host_index
from tilewise.arrays.appends import Guard
from tilewise.arrays.framework import Eager, Framework
from tilewise.problem.backend import Plan
from tilewise.problem.call import Call, Indices, Inputs
from tilewise.problem.shapes import Problem, Spec, argument, check_shapes

MAX_PLANS = 128  # the shapes of a model's layers, many times over
MAX_SEQUENCES = 2**17  # in all plans together; each takes a few hundred bytes
NO_INDICES = Indices()


class Prepared(NamedTuple):
    problem: Problem
    plan: Plan
    guard: Guard | None  # of an append
    indices: Indices  # as the plan takes them ...
    varying: list[str]  # ... but for these, which each call brings
    recipes: dict[Hashable, Any]  # how `passes` makes each kind of result


_plans: dict[Hashable, Prepared] = {}
shortcuts: dict[Hashable, Any] = {}  # into those plans; see `shortcut`


def prepare(framework: Eager, call: Call) -> tuple[Prepared, Call]:
    """The plan for `call`, and the call with its indices in the form that plans take."""
    options, inputs, indices = call
    places = None if indices is NO_INDICES else index_key(framework, indices)
    key = (options, framework.signature(inputs), places)
    prepared = _plans.get(key)
    if prepared is None:
        prepared = _build(framework, call)
        if len(_plans) >= MAX_PLANS or sum(map(_sequences, list(_plans.values()))) > MAX_SEQUENCES:
            forget_plans()  # safe among threads, unlike an eviction, and a plan is soon rebuilt
        _plans[key] = prepared
    if places is not None:
        settled = prepared.indices
        for name in prepared.varying:
            settled = settled._replace(**{name: _settle(framework, name, getattr(indices, name))})
        call = Call(options, inputs, settled)
    return prepared, call


def forget_plans() -> None:
    _plans.clear()
    shortcuts.clear()


def describe(framework: Framework, call: Call, known: Callable[[Any], bool] = bool) -> Problem:
    """Check the shapes and dtypes of `call`, whose arrays need have no contents."""
    specs = {}
    for name, x in zip(Inputs._fields + Indices._fields, call.inputs + call.indices, strict=True):
        if framework.owns(x):
            specs[name] = framework.spec(x)
        elif x is not None:
            specs[name] = Spec(getattr(x, "shape", ()), "int64")
    return check_shapes(call.options, specs, known)


def check_devices(framework: Eager, call: Call) -> str:
    """The device that all the arrays of `call` are on."""
    device = framework.device(call.inputs.q)
    for name, x in zip(Inputs._fields + Indices._fields, call.inputs + call.indices, strict=True):
        if framework.owns(x) and framework.device(x) != device:
            shown = argument(name, call.options.kind)
            raise ValueError(f"{shown} must be on {device} like q, got {framework.device(x)}")
    return device


def _sequences(prepared: Prepared) -> int:
    return math.prod(prepared.problem.batch)


def index_key(framework: Eager, indices: Indices) -> Hashable:
    """A plan is built from the contents of the indices on the host, except the page table."""
    key = list(indices)
    for i, x in enumerate(indices):
        if x is not None and type(x) is not int:
            name = Indices._fields[i]
            if not framework.owns(x):
                x = np.asarray(host_index(name, x))
                key[i] = x.shape, name == "block_table" or x.tobytes()
            elif name == "block_table" or framework.device(x) != "cpu":
                key[i] = framework.signature((x,))
            else:
                key[i] = framework.contents(x)
    return tuple(key)


def _on_device(framework: Eager, x: Any) -> bool:
    return framework.owns(x) and framework.device(x) != "cpu"


def _settle(framework: Eager, name: str, x: Any) -> Any:
    if x is None or _on_device(framework, x):
        return x
    return host_index(name, framework.numpy(x) if framework.owns(x) else x)


def _build(framework: Eager, call: Call) -> Prepared:
    named = zip(Indices._fields, call.indices, strict=True)
    call = call._replace(indices=Indices(*[_settle(framework, name, x) for name, x in named]))
    problem = describe(framework, call)
    guard = None if call.inputs.k_new is None else Guard(framework, problem, call.inputs)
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
    varying = [
        name
        for name, x in call.indices._asdict().items()
        if x is not None and (name == "block_table" or _on_device(framework, x))
    ]
    fixed = call.indices._replace(**dict.fromkeys(varying))
    return Prepared(problem, plan, guard, fixed, varying, {})
