"""The one cache on a call's way: from its structure to the plan that serves it.

The structure is the dtypes, ranks, head sizes and devices, which arrays are present, which of them
are contiguous, and which axes broadcast. No length, stride, scale, window or index is part of it.
"""

import logging
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from tilewise.arrays.accept import accept_indices
from tilewise.arrays.appends import AppendChecks
from tilewise.arrays.framework import Eager, Framework
from tilewise.problem.backend import Backend
from tilewise.problem.call import Array, Call
from tilewise.problem.dtypes import accumulator
from tilewise.problem.record import EMPTY, Record, locate
from tilewise.problem.shapes import Problem, Shape, Spec, argument, check_shapes
from tilewise.problem.signature import Signature, trace_signature

MAX_PLANS = 1024  # a program has a few dozen, unless it draws its calls at random


class Plan(NamedTuple):
    signature: Signature
    backend: Backend
    append_checks: AppendChecks | None
    empty: Callable[[Shape], Array]  # allocates in the dtype of q, on its device
    empty_wide: Callable[[Shape], Array]  # allocates in the accumulator type; it may be `empty`
    gradient_recipes: dict[Hashable, Any]  # kept here by `passes.backward`


_plans: dict[Hashable, Plan] = {}


def find_plan(framework: Eager, call: Call) -> tuple[Plan, Call, Record]:
    """Check the shapes of `call`. Returns its plan, the call with its indices read, its record."""
    options, inputs, indices = call
    record = EMPTY[:]
    structure = framework.write(record, inputs, indices)
    key = (
        structure,
        options.kind,
        options.layout,
        options.backend,
        not options.softcap,
        options.rules,
    )
    plan = _plans.get(key)
    if plan is not None and plan.signature.guards(record):
        return plan, call, record

    accepted = accept_indices(framework, indices)
    if any(accepted[name] is not x for name, x in indices.items()):
        return find_plan(framework, Call(options, inputs, accepted))
    if len(_plans) >= MAX_PLANS:
        forget_plans()  # unlike an eviction, this is safe among threads
    record = EMPTY[:]
    plan = _plans[key] = _build(framework, call, record)
    return plan, call, record


def admit_append(framework: Eager, call: Call) -> Call:
    """Check the memory of an append that no plan serves; see `AppendChecks.admit`."""
    call = call._replace(indices=accept_indices(framework, call.indices))
    signature = _trace(framework, call, record := EMPTY[:])
    inputs = AppendChecks(framework, signature, record).admit(call.inputs, record)
    return call._replace(inputs=inputs or call.inputs)


def announce(backend: str, reason: str) -> None:
    """This log is how a user sees which back end serves a call."""
    logging.getLogger("tilewise").debug("the %s back end serves %s", backend, reason)


def forget_plans() -> None:
    _plans.clear()


def describe(framework: Framework, call: Call, known: Callable[[Any], bool] = bool) -> Problem:
    """Check the shapes and dtypes of `call`, whose arrays need have no contents."""
    specs = {
        name: framework.spec(x) if framework.owns(x) else Spec(getattr(x, "shape", ()), "int64")
        for name, x in (call.inputs | call.indices).items()
    }
    return check_shapes(call.options, specs, known)


def check_devices(framework: Eager, call: Call) -> str:
    """The device that all the inputs of `call` are on. An index may also lie on the CPU."""
    device = framework.device(call.inputs["q"])
    for name, x in (call.inputs | call.indices).items():
        found = framework.device(x) if framework.owns(x) else device
        if found != device and (name in call.inputs or found != "cpu"):
            shown = argument(name, call.options.kind)
            raise ValueError(f"{shown} must be on {device} like q, got {found}")
    return device


def _trace(framework: Eager, call: Call, record: Record) -> Signature:
    """Also writes the call's record."""
    arrays = call.inputs | call.indices
    if framework.write(record, arrays) is None:
        describe(framework, call)
        raise ValueError(
            f"tilewise cannot read arrays on {check_devices(framework, call)}, or with over 64 axes"
        )
    return trace_signature(call.options, locate(record, framework, arrays), record)


def _build(framework: Eager, call: Call, record: Record) -> Plan:
    signature = _trace(framework, call, record)
    append_checks = AppendChecks(framework, signature, record) if "k_new" in call.inputs else None
    device, chosen = check_devices(framework, call), call.options.backend
    name = chosen or {"cpu": "cpu", "cuda": "triton"}.get(device.split(":")[0])
    backend: Backend
    if name == "triton" and framework.name == "torch":
        from tilewise.gpu.plan import GpuBackend

        backend = GpuBackend(signature, call, framework)
    elif name == "cpu" and device == "cpu":
        from tilewise.cpu.backend import CpuBackend

        backend = CpuBackend(signature, call, framework)
    else:
        raise ValueError(
            f"backend={chosen!r} cannot run {framework.name} arrays on {device}: "
            "'cpu' takes arrays on the CPU, and 'triton' takes torch tensors on a CUDA device"
        )
    q, dtype = call.inputs["q"], signature.first.dtype
    announce(name, f"calls like this one on {', '.join(signature.entries)} in {dtype}")
    wide = accumulator(dtype)
    empty = {x: framework.allocator(x, q) for x in (dtype, wide)}
    return Plan(signature, backend, append_checks, empty[dtype], empty[wide], {})
