"""`key_mass`, from passes that the back ends have anyway.

The gradient of v is `P^T dO`, so with `dO = 1` it is the weights summed over the queries. That
gradient also sums over the query heads of a group, so each head puts its 1 in a column of its own.
This computes the scores twice. Where the weights are few, the CPU writes them out and sums them.
"""

import math

from tilewise.arrays import passes
from tilewise.arrays.framework import Eager
from tilewise.arrays.plans import describe, find_plan
from tilewise.problem.call import Array, Arrays, Call

MAX_COLUMNS = 128  # heads of a group in one pass; a GPU's kernels hold no wider rows of float32
GPU_COLUMNS = 16  # a GPU's product takes so many anyway, and loads only aligned rows as vectors
FEW_WEIGHTS = 2**22  # 16 MiB, which an L3 cache holds
FEW_QUERIES = 2**12  # NumPy adds rows one after another, so with more its sum would round too much


def key_mass(framework: Eager, call: Call, outputs: Arrays | None) -> Arrays:
    """The forward pass of a call of the kind "mass", into `outputs` if given."""
    on_cpu = call.options.backend != "triton" and framework.device(call.inputs["q"]) == "cpu"
    mass = _from_weights(framework, call) if on_cpu and "key_indices" not in call.inputs else None
    if mass is None:
        mass = _from_gradient(framework, call, on_cpu)
    if outputs is None:
        return {"out": mass}
    outputs["out"][...] = mass
    return outputs


def _from_weights(framework: Eager, call: Call) -> Array:
    """None, unless the weights are few or no more than the numbers in k."""
    options, inputs, indices = call
    call = Call(options._replace(kind="weights"), inputs, indices)
    plan, call, record = find_plan(framework, call)
    shape = plan.signature.out_shape(record)
    if shape[-2] > FEW_QUERIES or math.prod(shape) > max(FEW_WEIGHTS, math.prod(inputs["k"].shape)):
        return None
    weights, rounded = plan.empty_wide(shape), plan.empty is not plan.empty_wide
    outputs = {"out": plan.empty(shape), "unrounded": weights} if rounded else {"out": weights}
    passes.forward(framework, call, "out", outputs)
    return weights.sum(-2)


def _from_gradient(framework: Eager, call: Call, on_cpu: bool) -> Array:
    problem, q, xp = describe(framework, call), call.inputs["q"], framework.namespace
    batch, heads, group = problem.batch, problem.kv_heads, problem.group
    mass = framework.allocator(problem.out_dtype, q)((*batch, heads, group, problem.k_len))
    columns = group if on_cpu else -(-group // GPU_COLUMNS) * GPU_COLUMNS
    identity = framework.allocator(problem.dtype, q)((heads, group * columns))
    identity[...] = 0
    identity[:, :: columns + 1] = 1
    identity = identity.reshape((heads * group, 1, columns))

    options, leaks = call.options._replace(kind="dense"), False
    for first in range(0, group, MAX_COLUMNS):
        ones = identity[..., first : first + MAX_COLUMNS]
        # The gradient of v does not depend on v, so any finite values will do.
        v = xp.broadcast_to(ones[0], (*batch, heads, problem.k_len, ones.shape[-1]))
        dense = Call(options, call.inputs | {"v": v}, call.indices)
        upstream = passes.forward(framework, dense, "saved")
        out = upstream.pop("out")
        # A row of NaN weights would spoil every head's column, since 0 * NaN is NaN. A GPU does not
        # wait to learn whether there is one.
        spoiled = xp.isnan(upstream["row_sum"])
        if leaks := group > 1 and (not on_cpu or spoiled.any()):
            dense.inputs["q"] = xp.where(spoiled[..., None], 0, q)
            upstream["row_max"][spoiled], upstream["row_sum"][spoiled] = math.inf, 0
        upstream = {"unrounded": out, **upstream, "d_out": xp.broadcast_to(ones, out.shape)}
        d_v = passes.backward(framework, dense, upstream, ("v",), rounded=False)["v"]
        mass[..., first : first + MAX_COLUMNS, :] = d_v[..., : group - first].swapaxes(-1, -2)
    mass = mass.reshape(problem.out_shape)
    return xp.where(spoiled.any(-1)[..., None], math.nan, mass) if leaks else mass
