"""Checks a user's arguments on this rank, and describes them for the ranks to compare."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewise.arrays.accept import accept_inputs, host_index
from tilewise.arrays.plans import check_devices, describe
from tilewise.arrays.torch.framework import TORCH, autocast
from tilewise.arrays.torch.tensors import TENSORS
from tilewise.arrays.torch.watchers import opaque
from tilewise.distributed.agreement import CallSummary
from tilewise.distributed.partial import PER_HEAD, Local
from tilewise.problem.call import Arrays, Call, Options, integer, is_captured, present
from tilewise.problem.sequences import check_sequences
from tilewise.problem.shapes import Problem, argument
from tilewise.rules.trace import Rule

# These options exist only in a single process. Here they may be passed as None or False.
_UNSUPPORTED = (
    "mask",
    "bias",
    "q_range",
    "k_range",
    "check_finite",
    "block_table",
    "k_scale",
    "v_scale",
)


def refuse(unsupported: dict[str, Any]) -> None:
    for name, value in unsupported.items():
        if name not in _UNSUPPORTED or (value is not None and value is not False):
            raise TypeError(f"tilewise.distributed does not support the option {name}")


def plain(name: str, x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch tensor, got {type(x).__name__}")
    tensor = x.resolve_neg()
    if opaque([tensor]) and (x.numel() or x.is_meta):
        found = f"{type(x).__name__} of layout {x.layout} on {x.device}"
        raise TypeError(f"{name} must be a plain dense tensor with contents, got a {found}")
    return tensor


def accept(options: Options, inputs: Arrays, group: Any) -> tuple[Local, Problem]:
    """Check this rank's arguments as those of a call in a single process."""
    plain("q", inputs["q"])
    inputs = autocast(accept_inputs(TENSORS, inputs, options.kind), options.kind)
    inputs = {name: plain(argument(name, options.kind), x) for name, x in inputs.items()}
    call = Call(options, inputs, {})
    problem, device = describe(TENSORS, call), check_devices(TENSORS, call)
    if device != "cpu" and "cuda:nccl" not in dist.get_backend_config(group):
        raise ValueError(f"q is on {device}, which needs a group with the NCCL backend")
    if device == "cpu" and "cpu:" not in dist.get_backend_config(group):
        raise ValueError("q is on the CPU, which needs a group with the gloo backend")
    return _with_heads(Local(options, inputs), problem.q_heads), problem


def add_rules(local: Local, mask_mod: Rule, score_mod: Rule) -> Local:
    if mask_mod is None and score_mod is None:
        return local
    options, inputs, _ = TORCH.with_rules(Call(*local, {}), mask_mod, score_mod, aligned=True)
    return Local(options, {name: plain(argument(name), x) for name, x in inputs.items()})


def _with_heads(local: Local, q_heads: int) -> Local:
    """Give matrices a head axis, and expand `sinks` and `alibi_slopes` to every head."""
    changed = {}
    for name, x in local.inputs.items():
        if name in PER_HEAD:
            changed[name] = x.expand(*x.shape[:-1], q_heads)
        elif x.ndim == 2 and not is_captured(name):
            changed[name] = x.unsqueeze(local.head_axis)
    return local._replace(inputs=local.inputs | changed)


def declare(summary: CallSummary, local: Local, **others: Any) -> None:
    """Add all that the ranks must agree on. The lengths of q, k and v may differ."""
    options = local.options._asdict()
    options["causal and window"] = options.pop("left"), options.pop("right")
    options["mask_mod and score_mod"] = getattr(options.pop("rules"), "text", None)
    options["the numbers that the rules use"] = options.pop("numbers")
    summary.shared |= options | others
    for name, x in local.inputs.items():
        if name != "seed":
            shown = name if is_captured(name) else argument(name, local.options.kind)
            shape = list[Any](x.shape)
            if name in ("k", "v") or (name == "q" and local.options.kind != "cached"):
                shape[local.axis] = "S"
            summary.shared |= {
                f"the shape of {shown}": shape,
                f"the dtype of {shown}": x.dtype,
                f"the device type of {shown}": x.device.type,
                f"whether {shown} needs a gradient": x.requires_grad and torch.is_grad_enabled(),
            }
            if name in PER_HEAD:
                summary.shared[name] = x.tolist()


def offsets(problem: Problem, q_offset: Any, k_offset: Any) -> tuple[int | None, int]:
    if q_offset is not None:
        q_offset = host_index("q_offset", integer("q_offset", q_offset, "an int or None"))
    k_offset = host_index("k_offset", integer("k_offset", k_offset))
    if k_offset:
        check_sequences(problem, present(q_offset=q_offset, k_offset=k_offset))
    return q_offset, k_offset
