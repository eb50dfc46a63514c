"""`attention` and `cached_attention` over a sequence that is split across ranks."""

import math
from typing import Any, Unpack, overload

from torch import Tensor

from tilewise.api import lse_unit, results
from tilewise.arrays.accept import seed_bits
from tilewise.arrays.torch.tensors import TENSORS
from tilewise.distributed import arguments, decode, documents, shards
from tilewise.distributed.agreement import agreement, uncompiled
from tilewise.distributed.ring import Ring, RingAttention
from tilewise.distributed.schedule import Pattern
from tilewise.problem.call import Arrays, check_options, flag, present, within
from tilewise.problem.sequences import check_equal_lengths
from tilewise.problem.shapes import Problem
from tilewise.typing import (
    Backend,
    Layout,
    MaskMod,
    Off,
    On,
    RingOptions,
    ScoreMod,
    SplitCacheOptions,
    Window,
)


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Off = ..., return_max: Off = ...,
    **options: Unpack[RingOptions],
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: On, return_max: Off = ...,
    **options: Unpack[RingOptions],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = ..., return_max: On,
    **options: Unpack[RingOptions],
) -> tuple[Tensor, ...]: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = ..., return_max: bool = ...,
    **options: Unpack[RingOptions],
) -> Tensor | tuple[Tensor, ...]: ...  # fmt: skip
@uncompiled
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any = None,
    cu_seqlens: Any = None,
    causal: bool = False,
    window: Window = None,
    q_offset: int | None = None,
    k_offset: int = 0,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    layout: Layout = "bhsd",
    return_lse: bool = False,
    return_max: bool = False,
    lse_base: float = math.e,
    backend: Backend | None = None,
    **unsupported: Any,
) -> Any:
    """`tilewise.attention` over the whole sequence, for this rank's queries.

    Args:
        q: this rank's `shard` of `(..., Hq, Sq, D)`.
        k, v: its shards of `(..., Hkv, Sk, D)` and `(..., Hkv, Sk, Dv)`.
        group: the process group; by default all processes.
        cu_seqlens: the n + 1 offsets of the documents in the whole sequence, shared by all batch
            entries. A query sees only its own document, as in `tilewise.varlen_attention`.

    The other options are those of `tilewise.attention`, the same on every rank; the offsets are
    ints. The gradient of `sinks`, `alibi_slopes` and each array that a rule reads is this rank's
    share, to be summed over the ranks like that of any weight that they all hold.

    Returns:
        This rank's shard of `out`, or of `(out, lse)`.

    >>> import torch
    >>> from tilewise.distributed import shard, unshard
    >>> q = k = shard(torch.zeros(3, 8))
    >>> v = shard(torch.tensor([[1.0], [3.0], [7.0]]))
    >>> unshard(attention(q, k, v, causal=True, cu_seqlens=[0, 2, 3])).ravel()
    tensor([1., 2., 7.])
    """
    with agreement(group) as summary:
        arguments.refuse(unsupported)
        options = check_options(
            "dense", layout, causal, window, scale, softcap, dropout, False, backend, return_max
        )
        unit, return_lse = lse_unit(lse_base), flag("return_lse", return_lse)
        cu = None if cu_seqlens is None else documents.host_offsets(cu_seqlens)
        inputs = {"q": q, "k": k, "v": v} | present(sinks=sinks, alibi_slopes=alibi_slopes)
        if options.dropout:
            inputs["seed"] = TENSORS.seed(seed, arguments.plain("q", q))
        local, problem = arguments.accept(options, inputs, group)
        if cu is not None:
            mask_mod, score_mod = documents.with_own_heads(mask_mod, score_mod, problem.q_heads)
        local = arguments.add_rules(local, mask_mod, score_mod)
        arguments.declare(summary, local, return_lse=return_lse, lse_base=float(lse_base))
        q_offset, k_offset = arguments.offsets(problem, q_offset, k_offset)
        summary.shared |= {
            "q_offset and k_offset": (q_offset, k_offset),
            "cu_seqlens": None if cu is None else cu.tolist(),
            "seed": seed_bits(seed) if options.dropout and seed is not None else None,
        }
        summary.lengths = problem.q_len, problem.k_len

    q_len, k_len = map(shards.whole_length, "qk", summary.all_lengths)
    if local.options.rules is not None and not causal and q_offset is None:
        check_equal_lengths(q_len, k_len)
    if cu is not None:
        documents.check_lengths(cu, q_len, k_len)
        cu = cu if math.prod(problem.batch) else None  # an empty batch would pack into no heads
    if cu is not None:
        local = documents.pack(local, problem)
    q_offset = k_len - q_len if q_offset is None else q_offset
    pattern = Pattern(q_len, k_len, options.left, options.right, q_offset, k_offset, cu)
    ring = Ring(group, pattern, local)
    tensors = RingAttention.apply(ring, local.options, [*local.inputs], *local.inputs.values())  # type: ignore[no-untyped-call]
    outputs = dict(zip(("out", "lse", "max"), tensors, strict=True))
    if cu is not None:
        outputs = documents.unpack(outputs, problem)
    return _results(problem, outputs, unit if return_lse else None)


@overload
def cached_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, prompt_len: int | None = ...,
    generated: int = ..., *, return_lse: Off = ..., return_max: Off = ...,
    **options: Unpack[SplitCacheOptions],
) -> Tensor: ...  # fmt: skip
@overload
def cached_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, prompt_len: int | None = ...,
    generated: int = ..., *, return_lse: On, return_max: Off = ...,
    **options: Unpack[SplitCacheOptions],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def cached_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, prompt_len: int | None = ...,
    generated: int = ..., *, return_lse: bool = ..., return_max: On,
    **options: Unpack[SplitCacheOptions],
) -> tuple[Tensor, ...]: ...  # fmt: skip
@overload
def cached_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, prompt_len: int | None = ...,
    generated: int = ..., *, return_lse: bool = ..., return_max: bool = ...,
    **options: Unpack[SplitCacheOptions],
) -> Tensor | tuple[Tensor, ...]: ...  # fmt: skip
@uncompiled
def cached_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    prompt_len: int | None = None,
    generated: int = 0,
    *,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    group: Any = None,
    causal: bool = True,
    window: Window = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    layout: Layout = "bhsd",
    return_lse: bool = False,
    return_max: bool = False,
    lse_base: float = math.e,
    backend: Backend | None = None,
    **unsupported: Any,
) -> Any:
    """Decode over a cache that is split across the ranks. Only q and the partial results travel.

    Each rank's cache starts with its `shard` of the prompt's keys and values. Later tokens follow
    on rank 0, which holds the prompt's end; it alone needs room for them.

    Args:
        q: `(..., Hq, Sq, D)`, the sequence's last positions after the append; not a shard. Only
            rank 0's values are used, but every rank passes the same shape.
        k_cache, v_cache: `(..., Hkv, capacity, D or Dv)`, in the dtype of q.
        prompt_len: the prompt's whole length. By default the caches hold its shards and no more.
        generated: the tokens already stored after the prompt.
        k_new, v_new: `(..., Hkv, S_new, D or Dv)`; rank 0 writes its own after the stored tokens.

    The other options are those of `tilewise.cached_attention`, the same on every rank.

    Returns:
        `out` or `(out, lse)`, with the same bits on every rank.

    >>> import torch
    >>> k_cache, v_cache = torch.zeros(4, 8), torch.ones(4, 1)
    >>> q = k = torch.zeros(1, 8)
    >>> cached_attention(q, k_cache, v_cache, 1, k_new=k, v_new=torch.tensor([[5.0]]))
    tensor([[3.]])
    """
    with agreement(group) as summary:
        arguments.refuse(unsupported)
        options = check_options(
            "cached", layout, causal, window, scale, softcap, 0.0, False, backend, return_max
        )
        unit, return_lse = lse_unit(lse_base), flag("return_lse", return_lse)
        inputs = {"q": q, "k": k_cache, "v": v_cache}
        inputs |= present(sinks=sinks, alibi_slopes=alibi_slopes, k_new=k_new, v_new=v_new)
        local, problem = arguments.accept(options, inputs, group)
        local = arguments.add_rules(local, mask_mod, score_mod)
        arguments.declare(summary, local, return_lse=return_lse, lse_base=float(lse_base))
        prompt_len = None if prompt_len is None else within("prompt_len", prompt_len, 0)
        generated = within("generated", generated, 0)
        summary.shared |= {"prompt_len": prompt_len, "generated": generated}
        summary.lengths = problem.k_len, 0
        local, generated = decode.check_caches(local, prompt_len, generated, group)

    if prompt_len is None:
        prompt_len = shards.whole_length("k_cache", summary.all_lengths[0])
    outputs = decode.attend(local, prompt_len, generated, group)
    return _results(problem, outputs, unit if return_lse else None)


def _results(problem: Problem, outputs: Arrays, unit: float | None) -> Any:
    """The results in the user's shapes: if q was a matrix, they have no head axis."""
    shape = problem.out_shape
    shaped = {
        name: x.reshape(shape if name == "out" else shape[:-1]) for name, x in outputs.items()
    }
    return results(TENSORS, problem.options, shaped, unit)
