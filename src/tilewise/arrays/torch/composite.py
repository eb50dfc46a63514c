"""The composite back end on torch tensors, and the derivatives that it provides."""

import contextlib
from collections.abc import Collection
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from tilewise.arrays.accept import host_index
from tilewise.arrays.plans import admit_append, announce, check_devices, describe
from tilewise.arrays.torch.devices import why_unserved
from tilewise.arrays.torch.tensors import TENSORS
from tilewise.arrays.torch.watchers import PLAIN_TYPES, jit_tracing, known
from tilewise.composite import route
from tilewise.composite.toolkit import Toolkit
from tilewise.problem.call import Arrays, Call
from tilewise.problem.dtypes import accumulator
from tilewise.rules.evaluate import torch_operations


def why_needed(call: Call) -> str | None:
    """Why no kernel serves this call, whatever derivatives are taken; None if one does."""
    q, backend = call.inputs["q"], call.options.backend
    if backend is not None or q.is_cpu or q.is_meta:
        return "a call that names it" if backend == "composite" else None
    reason = why_unserved(q)
    return reason and f"a call that no kernel can: {reason}"


def attend(call: Call, reason: str) -> Arrays:
    """Every output, as part of the graph. `reason` says why no kernel serves the call."""
    q = call.inputs["q"]
    stand_in = type(torch.func.debug_unwrap(q)) not in PLAIN_TYPES
    traced = stand_in or torch.compiler.is_compiling() or jit_tracing()
    if not traced:
        announce("composite", reason)
        check_devices(TENSORS, call)
        call = admit_append(TENSORS, call) if "k_new" in call.inputs else call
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
    device = q.device.type
    casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    with torch.autocast(device, enabled=False) if casts else contextlib.nullcontext():
        return {name: x.contiguous() for name, x in route.run(toolkit, problem, call).items()}


def gradients(call: Call, upstream: Arrays, wanted: Collection[str], reason: str) -> Arrays:
    """A backward pass that has derivatives of every order. It reads only "d_out" and "d_lse"."""
    names = [name for name in ("out", "lse") if f"d_{name}" in upstream]

    def forward(leaves: Arrays) -> Arrays:
        outputs = attend(call._replace(inputs=call.inputs | leaves), reason)
        return {name: outputs[name] for name in names}

    pull = torch.func.vjp(forward, {name: call.inputs[name] for name in wanted})[1]
    results: Arrays = pull({name: upstream[f"d_{name}"] for name in names})[0]
    return results


def _index(name: str, x: Any, traced: bool) -> Any:
    if isinstance(x, (Tensor, torch.SymInt)):
        return x
    return torch.as_tensor(x) if traced and type(x) is not int else host_index(name, x)


def _contents(x: Any) -> np.ndarray[Any, Any] | None:
    """None for a tensor that has none, or that has one value for each example of a `vmap`."""
    if not isinstance(x, Tensor):
        return np.asarray(x)
    plain = torch.func.debug_unwrap(x)
    if plain.shape != x.shape or plain.is_meta or type(plain) not in PLAIN_TYPES:
        return None
    with torch._C._DisableFuncTorch():
        return np.array(plain.tolist(), TENSORS.spec(x).dtype).reshape(x.shape)
