"""A few queries over a cache that is split across the ranks."""

from typing import Any

import torch
import torch.distributed as dist

from tilewise.arrays.plans import admit_append
from tilewise.arrays.torch.autograd import needs_gradient, refuse_gradients
from tilewise.arrays.torch.tensors import TENSORS
from tilewise.distributed import shards
from tilewise.distributed.agreement import gather, shared_faults, size_and_rank
from tilewise.distributed.partial import Local, Partial
from tilewise.distributed.schedule import Pattern
from tilewise.problem.call import Arrays, Call


def check_caches(
    local: Local, prompt_len: int | None, generated: int, group: Any
) -> tuple[Local, int]:
    """Check the caches. Returns the call, and `generated` with the new tokens counted."""
    inputs, (ranks, rank) = local.inputs, size_and_rank(group)
    if needs_gradient(inputs.values()):
        refuse_gradients(inputs)
    if not inputs["q"].dtype == inputs["k"].dtype == inputs["v"].dtype:
        raise TypeError("a cache that is split across ranks must have the dtype of q")
    new = inputs["k_new"].shape[local.axis] if "k_new" in inputs else 0
    if prompt_len is None:
        if generated or new:
            raise ValueError("generated and k_new need prompt_len, to tell where the prompt ends")
        return local, 0

    needed = shards.shard_length(prompt_len, ranks, rank) + (generated + new if rank == 0 else 0)
    if needed > (capacity := inputs["k"].shape[local.axis]):
        raise ValueError(f"k_cache must have room for {needed} tokens, got {capacity}")
    if rank == 0 and "k_new" in inputs:
        local = local._replace(inputs=admit_append(TENSORS, Call(*local, {})).inputs)
    return local, generated + new


@torch.inference_mode()  # a cache that was made in this mode can be written in no other
def _append(local: Local, stop: int) -> None:
    """Write the new tokens to the slots before `stop`."""
    inputs = local.inputs
    for name in "kv" if "v_new" in inputs else "k":
        cache, tokens = inputs[name], inputs[f"{name}_new"]
        new = tokens.shape[local.axis]
        slots = cache.narrow(local.axis, stop - new, new)
        slots.copy_(tokens.reshape(slots.shape))


def attend(local: Local, prompt_len: int, generated: int, group: Any) -> Arrays:
    """Append, then attend. The ranks have agreed on the call, and `generated` counts the append."""
    ranks, rank = size_and_rank(group)
    q = local.inputs["q"].detach().clone(memory_format=torch.contiguous_format)
    dist.broadcast(q, group=group, group_src=0)
    if rank == 0 and "k_new" in local.inputs:
        _append(local, shards.shard_length(prompt_len, ranks, rank) + generated)
    options = local.options._replace(kind="dense")
    stored = {name: x for name, x in local.inputs.items() if name not in ("k_new", "v_new")}
    local = Local(options, stored | {"q": q})
    k, v = local.inputs["k"], local.inputs["v"]

    early, late = shards.chunks(prompt_len, ranks, rank)
    q_len, k_len = q.shape[local.axis], prompt_len + generated
    q_runs, k_runs = [range(q_len)], [early, range(late.start, k_len) if rank == 0 else late]
    pattern = Pattern(q_len, k_len, options.left, options.right, k_len - q_len, 0)
    (start,) = pattern.without_keys(q_runs)
    own = local.forward(start, k, v, local.inputs.get("sinks") if rank == 0 else None)
    with shared_faults(local.fallible, group) as faults:
        for block in pattern.blocks(q_runs, k_runs):
            keys, values = local.rows(k, block.keys), local.rows(v, block.keys)
            for piece in block.pieces:
                local.accumulate(own, piece, keys, values, faults)

    sizes = [x.shape[-1] for x in own]
    parts = gather(torch.cat(own, -1), group)
    total, *others = (Partial(*torch.split(part, sizes, -1)) for part in parts)
    for other in others:
        total.join(other)
    outputs = total.finish()
    return outputs | {"out": outputs["out"].to(q.dtype).contiguous()}
