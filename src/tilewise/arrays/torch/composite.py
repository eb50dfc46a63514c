"""The composite back end on torch tensors, and the derivatives that it provides."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from tilewise.arrays.accept import host_index
from tilewise.arrays.derivatives import MOVING, Derivative
from tilewise.arrays.plans import admit_append, announce, check_devices, describe
from tilewise.arrays.torch.devices import why_unserved
from tilewise.arrays.torch.tensors import TENSORS
from tilewise.arrays.torch.watchers import PLAIN_TYPES, jit_tracing, known
from tilewise.composite import attention, route
from tilewise.composite.toolkit import Toolkit
from tilewise.problem.call import Arrays, Call
from tilewise.problem.dtypes import accumulator
from tilewise.problem.shapes import Problem
from tilewise.rules.evaluate import torch_operations

Blocks = Iterable[tuple[int, Arrays]]  # see `attention.blocks`
_SIZES = Tensor, torch.SymInt  # a dynamic size in each of the two ONNX exporters


def why_needed(call: Call) -> str | None:
    """Why no kernel serves this call, whatever derivatives are taken; None if one does."""
    q, backend = call.inputs["q"], call.options.backend
    if call.options.kind == "weights" and not (q.is_meta or (q.is_cpu and backend != "triton")):
        return "attention_weights, which has a kernel only on the CPU"
    if backend is not None or q.is_cpu or q.is_meta:
        return "a call that names it" if backend == "composite" else None
    reason = why_unserved(q)
    return reason and f"a call that no kernel can: {reason}"


def attend(call: Call, reason: str) -> Arrays:
    """Every output, from operations that torch records. `reason` says why no kernel is used."""
    q = call.inputs["q"]
    stand_in = type(torch.func.debug_unwrap(q)) not in PLAIN_TYPES
    traced = stand_in or torch.compiler.is_compiling() or jit_tracing()
    if not traced:
        announce("composite", reason)
        check_devices(TENSORS, call)
        call = admit_append(TENSORS, call) if "k_new" in call.inputs else call
    toolkit, problem, call = _prepare(call, traced)
    with _without_autocast(q.device.type):
        return {name: x.contiguous() for name, x in route.run(toolkit, problem, call).items()}


def derive(call: Call, derivative: Derivative) -> Arrays:
    """The results of `derivative`, from plain tensors. The caller's autograd records none of it.

    Each block of queries is differentiated by itself, so only one block is in memory at a time.
    """
    announce("composite", derivative.describe())
    toolkit, problem, call = _prepare(call, traced=False)
    wide = getattr(torch, accumulator(problem.dtype))
    dtypes = {"out": call.inputs["q"].dtype, "lse": wide}
    dtypes |= {name: x.dtype for name, x in call.inputs.items()}
    with _own_autograd(), _without_autocast(call.inputs["q"].device.type):
        inputs, directions = _constants(call.inputs), [*map(_constants, derivative.directions)]
        for name in inputs.keys() & set(derivative.wanted).union(*directions):
            # A half type is widened, so that its gradient is summed in the accumulator type.
            inputs[name] = inputs[name].to(torch.promote_types(dtypes[name], wide)).requires_grad_()
        call, _ = route.check_indices(toolkit, problem, call._replace(inputs=inputs))
        blocks = attention.blocks(toolkit, problem, call)
        if derivative.cotangent is None:
            results = _tangents(problem, blocks, inputs, directions)
        else:
            cotangent, wanted = _constants(derivative.cotangent), derivative.wanted
            results = _input_gradients(problem, blocks, inputs, directions, cotangent, wanted)
    return {name: results[name].to(dtypes[name]).contiguous() for name in derivative.wanted}


def _input_gradients(
    problem: Problem,
    blocks: Blocks,
    inputs: Arrays,
    directions: list[Arrays],
    cotangent: Arrays,
    wanted: Sequence[str],
) -> Arrays:
    leaves = {name: inputs[name] for name in wanted}
    totals = {name: x.new_zeros(x.shape) for name, x in leaves.items()}
    for start, block in blocks:
        outputs, own = {"out": block["unrounded"], "lse": block["lse"]}, {}
        for name, x in cotangent.items():
            axis = attention.query_axis(problem, name)
            own[name] = x.narrow(axis, start, outputs[name].shape[axis])
        for name, x in _differentiate(outputs, own, inputs, directions, leaves).items():
            totals[name] += x
    return totals


def _tangents(problem: Problem, blocks: Blocks, inputs: Arrays, directions: list[Arrays]) -> Arrays:
    """A tangent is the gradient of a gradient, with respect to that gradient's cotangent."""
    parts = []
    for _, block in blocks:
        outputs = {"out": block["unrounded"], "lse": block["lse"]}
        zeros = {name: torch.zeros_like(x).requires_grad_() for name, x in outputs.items()}
        parts.append(_differentiate(outputs, zeros, inputs, directions, zeros))
    return {
        name: torch.cat([part[name] for part in parts], attention.query_axis(problem, name))
        for name in MOVING
    }


def _differentiate(
    outputs: Arrays, vector: Arrays, inputs: Arrays, directions: list[Arrays], leaves: Arrays
) -> Arrays:
    """The gradient for `leaves` of `outputs` times `vector`, after a step along each direction."""
    for direction in directions:
        outputs = _gradients(outputs, vector, {x: inputs[x] for x in direction}, again=True)
        vector = direction
    return _gradients(outputs, vector, leaves, again=False)


def _gradients(outputs: Arrays, vector: Arrays, leaves: Arrays, again: bool) -> Arrays:
    """The gradient of `outputs` times `vector`. With `again`, it can be differentiated in turn."""
    names = [name for name in vector if outputs[name].requires_grad]
    if not names:
        return {name: torch.zeros_like(x) for name, x in leaves.items()}
    gradients = torch.autograd.grad(
        [outputs[name] for name in names],
        [*leaves.values()],
        [vector[name].to(outputs[name].dtype) for name in names],
        retain_graph=True,
        create_graph=again,
        materialize_grads=True,
    )
    return dict(zip(leaves, gradients, strict=True))


def _constants(arrays: Arrays) -> Arrays:
    """Autograd cannot save a tensor that was made in inference mode."""
    return {name: x.clone() if x.is_inference() else x.detach() for name, x in arrays.items()}


@contextlib.contextmanager
def _own_autograd() -> Iterator[None]:
    """Turn autograd on below an operator, and hide this short-lived graph from the caller's hooks.

    A checkpoint's hooks would otherwise run the whole region again to unpack its tensors.
    """
    hooked = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    with torch.inference_mode(False), own_hooks if hooked else contextlib.nullcontext():
        yield


def _without_autocast(device: str) -> contextlib.AbstractContextManager[Any]:
    casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if casts else contextlib.nullcontext()


def _prepare(call: Call, traced: bool) -> tuple[Toolkit, Problem, Call]:
    """Check the shapes of `call`, and read those of its indices that are not tensors."""
    q = call.inputs["q"]
    indices = {name: _index(name, x, traced) for name, x in call.indices.items()}
    problem = describe(TENSORS, call := call._replace(indices=indices), known)

    def adopt(x: Any) -> Tensor:
        if isinstance(x, (int, torch.SymInt)):
            return torch.full((), cast(int, x), dtype=torch.int64, device=q.device)
        return torch.as_tensor(x).to(q.device, torch.int64)

    toolkit = Toolkit(
        torch_operations(accumulator(problem.dtype), q.device),
        arange=lambda start, stop: torch.arange(start, stop, device=q.device),
        swap=torch.transpose,
        matmul=torch.matmul,
        adopt=adopt,
        contents=(lambda x: None) if traced else _contents,
        one_block=traced,
    )
    return toolkit, problem, call


def _index(name: str, x: Any, traced: bool) -> Any:
    if isinstance(x, _SIZES):
        return x
    if traced and isinstance(x, (list, tuple)) and any(isinstance(n, _SIZES) for n in x):
        zero = torch.zeros((), dtype=torch.int64)  # `as_tensor` would freeze a dynamic size
        return torch.stack([zero + n for n in x])
    return torch.as_tensor(x) if traced and type(x) is not int else host_index(name, x)


def _contents(x: Any) -> np.ndarray[Any, Any] | None:
    """The values of `x`, or None if it has none or they differ between `vmap`'s examples."""
    if not isinstance(x, Tensor):
        return np.asarray(x)
    plain = torch.func.debug_unwrap(x)
    if plain.shape != x.shape or plain.is_meta or type(plain) not in PLAIN_TYPES:
        return None
    with torch._C._DisableFuncTorch():
        return np.array(plain.tolist(), TENSORS.spec(x).dtype).reshape(x.shape)
