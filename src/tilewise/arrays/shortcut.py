"""The short way for a repeated call on q, k and v alone: a look-up, an allocation, a foreign call.

For a small call, the general way's layers would take longer than the kernel.
"""

from collections.abc import Callable, Sequence

from tilewise.arrays import plans
from tilewise.arrays.framework import Eager
from tilewise.arrays.passes import output_specs
from tilewise.arrays.plans import NO_INDICES, index_key, prepare
from tilewise.cpu.threads import get_num_threads
from tilewise.problem.backend import Plan
from tilewise.problem.call import Array, Call, Indices, Inputs, Options


def attend(
    framework: Eager, options: Options, qkv: tuple[Array, ...], indices: Indices
) -> Array | None:
    """`out` for arrays that `framework` calls plain; None if the call needs the general way."""
    places = None if indices is NO_INDICES else index_key(framework, indices)
    key = (options, framework.signature(qkv), places, get_num_threads())
    shortcut = plans.shortcuts.get(key)
    if shortcut is None:
        prepared, _ = prepare(framework, Call(options, Inputs(*qkv), indices))
        run = None if prepared.varying or options.check_finite else _launch(prepared.plan)
        allocate = framework.allocator(output_specs(prepared.problem, "out").out, qkv[0])
        shortcut = plans.shortcuts[key] = run, allocate
    run, allocate = shortcut
    if run is None:
        return None
    out, address = allocate(), framework.address
    run((address(qkv[0]), address(qkv[1]), address(qkv[2]), address(out), 0, 0, 0, 0))  # no lse
    return out


def _launch(plan: Plan) -> Callable[[Sequence[int]], None] | None:
    from tilewise.cpu.plan import CpuPlan

    return plan.only_launch() if isinstance(plan, CpuPlan) else None
