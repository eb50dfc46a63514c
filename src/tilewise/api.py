"""The public functions. Each sorts its arguments into a `Call` and hands it to q's framework."""

import math
from collections.abc import Sequence
from typing import Any, Unpack, overload

from tilewise.arrays.accept import accept_inputs, accept_parts, add_ranges
from tilewise.arrays.detect import framework_of
from tilewise.arrays.framework import Framework
from tilewise.arrays.merge import check_parts, convert_lse, merge_parts
from tilewise.problem.call import Array, Arrays, Call, Options, check_options, flag, present, within
from tilewise.problem.shapes import MAX_LENGTH
from tilewise.typing import (
    A,
    AttentionOptions,
    Backend,
    CachedOptions,
    Layout,
    MaskMod,
    Off,
    On,
    Range,
    ScoreMod,
    Shaped,
    VarlenOptions,
    Window,
)


@overload
def attention(
    q: A, k: Shaped, v: Shaped, *, return_lse: Off = ..., return_max: Off = ...,
    **options: Unpack[AttentionOptions],
) -> A: ...  # fmt: skip
@overload
def attention(
    q: A, k: Shaped, v: Shaped, *, return_lse: On, return_max: Off = ...,
    **options: Unpack[AttentionOptions],
) -> tuple[A, A]: ...  # fmt: skip
@overload
def attention(
    q: A, k: Shaped, v: Shaped, *, return_lse: bool = ..., return_max: On,
    **options: Unpack[AttentionOptions],
) -> tuple[A, ...]: ...  # fmt: skip
@overload
def attention(
    q: A, k: Shaped, v: Shaped, *, return_lse: bool = ..., return_max: bool = ...,
    **options: Unpack[AttentionOptions],
) -> A | tuple[A, ...]: ...  # fmt: skip
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: Window = None,
    mask: Array = None,
    key_indices: Array = None,
    key_block: int = 1,
    q_range: Range = None,
    k_range: Range = None,
    q_offset: Any = None,
    k_offset: Any = 0,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Array = None,
    bias: Array = None,
    sinks: Array = None,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    broadcast_dropout: bool = False,
    layout: Layout = "bhsd",
    return_lse: bool = False,
    return_max: bool = False,
    lse_base: float = math.e,
    check_finite: bool = False,
    backend: Backend | None = None,
) -> Any:
    """Exact attention, without ever building the score matrix.

    Query i has the position `p = q_offset + i`, and key j has `t = k_offset + j`. A key is visible
    when every option that is given allows it. A query that sees no key gives zeros.

    Args:
        q: `(..., Hq, Sq, D)`, or `(Sq, D)` for one head. NumPy, torch or JAX; any strides.
        k: `(..., Hkv, Sk, D)`, where Hkv divides Hq. Leading axes broadcast.
        v: `(..., Hkv, Sk, Dv)`.
        causal: a query sees only the keys with `t <= p`.
        window: `(left, right)` sees `p - left <= t <= p + right`, with None for no bound.
            With `causal`, an int W sees the last W keys, the query's own included.
        mask: booleans that broadcast to `(..., Hq, Sq, Sk)`; True is visible.
        key_indices: integers that broadcast to `(..., H, Sq, n)`, where H is 1, Hkv or Hq. A query
            sees only the rows of k that it lists, in any order. A negative entry is unused.
        key_block: with m, an entry e lists the keys `e * m` to `e * m + m - 1`.
        q_range, k_range: `(start, stop)`, the rows that are not padding. Each bound is an int,
            None, or one per batch entry.
        q_offset: the first query's position. By default the last query has the last key's, so a
            causal mask is aligned at the bottom right. 0 aligns it at the top left.
        k_offset: the first key's position. It can only be given together with `q_offset`.
        scale: multiplies `q . k`; by default `1 / sqrt(D)`.
        softcap: turns a score s into `softcap * tanh(s / softcap)`.
        alibi_slopes: broadcasts to `(..., Hq)`; a score loses `slope * |p - t|`.
        bias: broadcasts to `(..., Hq, Sq, Sk)` and is added to the scores; -inf hides a key.
        sinks: broadcasts to `(..., Hq)`; a score that joins the softmax and has no value.
        mask_mod: `mask_mod(b, h, q_idx, kv_idx)` says whether a key is visible, from the batch
            entry, the query head, and the positions p and t. It is traced into the kernel.
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` gives the final score; -inf hides a key.
        dropout: the probability of dropping a weight.
        seed: fixes the dropout pattern; by default drawn from the framework's generator.
        broadcast_dropout: use one dropout pattern for all sequences and heads.
        layout: "bshd" swaps the head and sequence axes of q, k, v and the results.
        return_lse: also return each row's log-sum-exp, in float32 (float64 for float64).
        return_max: also return each row's largest visible score, last, in the shape of `lse`.
        lse_base: `math.e` or 2.
        check_finite: raise ValueError for non-finite q, k or v, or scores that overflow.
        backend: "cpu", "triton" or "composite"; by default it follows the device.

    Returns:
        `out` of shape `(..., Hq, Sq, Dv)`, or `(out, lse)` with `lse` of shape `(..., Hq, Sq)`.

    >>> import numpy as np
    >>> q = k = np.zeros((3, 8))
    >>> attention(q, k, np.array([[1.0], [2.0], [3.0]]), causal=True, window=2).ravel()
    array([1. , 1.5, 2.5])
    """
    options = check_options(
        "dense", layout, causal, window, scale, softcap, dropout, check_finite, backend, return_max
    )
    if broadcast_dropout is not False:
        options = options._replace(broadcast_dropout=flag("broadcast_dropout", broadcast_dropout))
    inputs = {"q": q, "k": k, "v": v}
    if not mask is bias is sinks is alibi_slopes is None:
        inputs |= present(mask=mask, bias=bias, sinks=sinks, alibi_slopes=alibi_slopes)
    if key_indices is not None or key_block != 1:
        options, inputs = select_keys(options, inputs, key_indices, key_block)
    framework, call = accept_call(options, inputs, given_offsets(q_offset, k_offset), seed)
    if q_range is not None or k_range is not None:
        add_ranges(call, present(q_range=q_range, k_range=k_range))
    if mask_mod is not None or score_mod is not None:
        call = framework.with_rules(call, mask_mod, score_mod, causal or q_offset is not None)
    return run_call(framework, call, return_lse, lse_base)


@overload
def varlen_attention(
    q: A, k: Shaped, v: Shaped, cu_seqlens_q: Any, cu_seqlens_k: Any = ..., *,
    return_lse: Off = ..., return_max: Off = ..., **options: Unpack[VarlenOptions],
) -> A: ...  # fmt: skip
@overload
def varlen_attention(
    q: A, k: Shaped, v: Shaped, cu_seqlens_q: Any, cu_seqlens_k: Any = ..., *,
    return_lse: On, return_max: Off = ..., **options: Unpack[VarlenOptions],
) -> tuple[A, A]: ...  # fmt: skip
@overload
def varlen_attention(
    q: A, k: Shaped, v: Shaped, cu_seqlens_q: Any, cu_seqlens_k: Any = ..., *,
    return_lse: bool = ..., return_max: On, **options: Unpack[VarlenOptions],
) -> tuple[A, ...]: ...  # fmt: skip
@overload
def varlen_attention(
    q: A, k: Shaped, v: Shaped, cu_seqlens_q: Any, cu_seqlens_k: Any = ..., *,
    return_lse: bool = ..., return_max: bool = ..., **options: Unpack[VarlenOptions],
) -> A | tuple[A, ...]: ...  # fmt: skip
def varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any = None,
    *,
    causal: bool = False,
    window: Window = None,
    q_offset: Any = None,
    k_offset: Any = 0,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Array = None,
    sinks: Array = None,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    broadcast_dropout: bool = False,
    return_lse: bool = False,
    return_max: bool = False,
    lse_base: float = math.e,
    check_finite: bool = False,
    backend: Backend | None = None,
) -> Any:
    """Attention within each of n sequences that are packed end to end.

    Args:
        q: `(total_q, Hq, D)`, or `(total_q, D)` for one head.
        k: `(total_k, Hkv, D)`.
        v: `(total_k, Hkv, Dv)`.
        cu_seqlens_q: the n + 1 row offsets, from 0. Rows past the last offset give zeros.
        cu_seqlens_k: the same for the keys; by default `cu_seqlens_q`.

    The options are those of `attention`, and positions restart in each sequence. The offsets are an
    int or one per sequence; `sinks` and `alibi_slopes` broadcast to `(n, Hq)`.

    Returns:
        `out` of shape `(total_q, Hq, Dv)`, or `(out, lse)` with `lse` of shape `(total_q, Hq)`.

    >>> import numpy as np
    >>> q = k = np.zeros((3, 8))
    >>> varlen_attention(q, k, np.array([[1.0], [3.0], [7.0]]), [0, 2, 3]).ravel()
    array([2., 2., 7.])
    """
    options = check_options(
        "packed", "bshd", causal, window, scale, softcap, dropout, check_finite, backend, return_max
    )
    if broadcast_dropout is not False:
        options = options._replace(broadcast_dropout=flag("broadcast_dropout", broadcast_dropout))
    if cu_seqlens_q is None:
        raise TypeError("cu_seqlens_q must list the sequences' row offsets, got None")
    inputs = {"q": q, "k": k, "v": v} | present(sinks=sinks, alibi_slopes=alibi_slopes)
    indices = given_offsets(q_offset, k_offset)
    indices |= present(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    framework, call = accept_call(options, inputs, indices, seed)
    if mask_mod is not None or score_mod is not None:
        call = framework.with_rules(call, mask_mod, score_mod, causal or q_offset is not None)
    return run_call(framework, call, return_lse, lse_base)


@overload
def cached_attention(
    q: A, k_cache: Shaped, v_cache: Shaped, cache_lens: Any, *,
    return_lse: Off = ..., return_max: Off = ..., **options: Unpack[CachedOptions],
) -> A: ...  # fmt: skip
@overload
def cached_attention(
    q: A, k_cache: Shaped, v_cache: Shaped, cache_lens: Any, *,
    return_lse: On, return_max: Off = ..., **options: Unpack[CachedOptions],
) -> tuple[A, A]: ...  # fmt: skip
@overload
def cached_attention(
    q: A, k_cache: Shaped, v_cache: Shaped, cache_lens: Any, *,
    return_lse: bool = ..., return_max: On, **options: Unpack[CachedOptions],
) -> tuple[A, ...]: ...  # fmt: skip
@overload
def cached_attention(
    q: A, k_cache: Shaped, v_cache: Shaped, cache_lens: Any, *,
    return_lse: bool = ..., return_max: bool = ..., **options: Unpack[CachedOptions],
) -> A | tuple[A, ...]: ...  # fmt: skip
def cached_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    cache_lens: Any,
    *,
    k_new: Array = None,
    v_new: Array = None,
    block_table: Any = None,
    cu_seqlens_q: Any = None,
    k_scale: Array = None,
    v_scale: Array = None,
    causal: bool = True,
    window: Window = None,
    mask: Array = None,
    key_indices: Array = None,
    key_block: int = 1,
    k_range: Range = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Array = None,
    bias: Array = None,
    sinks: Array = None,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    layout: Layout = "bhsd",
    return_lse: bool = False,
    return_max: bool = False,
    lse_base: float = math.e,
    check_finite: bool = False,
    check_slots: bool = True,
    backend: Backend | None = None,
) -> Any:
    """Append to a preallocated KV cache and attend to it, for inference.

    Args:
        q: `(B, Hq, Sq, D)`: each sequence's last positions, after the append.
        k_cache: `(B, Hkv, capacity, D)`, or with `block_table` `(pages, Hkv, page_size, D)`.
            It has the dtype of q, a half type under a float32 q, or int8 or float8 (e4m3).
        v_cache: likewise, with Dv.
        cache_lens: the tokens already stored; an int or one per sequence. It is not changed.
        k_new, v_new: `(B, Hkv, S_new, D or Dv)`, written in place after the stored tokens.
            If `v_cache` is the view `k_cache[..., :Dv]`, as in MLA, give `k_new` alone.
        block_table: `(B, max_pages)`, each sequence's pages in order.
        cu_seqlens_q: packs q, `k_new` and `v_new` as in `varlen_attention`, so that one call can
            mix prefill and decode. `layout` then describes only the caches.
        k_scale, v_scale: a quantised cache stores `value / scale`. A number, one per KV head, or
            one per token and head (the cache's shape less its last axis), which an append fills.
        check_slots: raise ValueError if `block_table` sends two new tokens to one slot. Without
            the check, such a slot ends up holding parts of either.

    The other options are those of `attention`. The last axis of `mask` and `bias` is the capacity.
    With `cu_seqlens_q`, `key_indices` is `(total_q, H, n)`.

    >>> import numpy as np
    >>> k_cache, v_cache = np.zeros((4, 8)), np.ones((4, 1))
    >>> q = k = np.zeros((1, 8))
    >>> cached_attention(q, k_cache, v_cache, 1, k_new=k, v_new=np.array([[5.0]]))
    array([[3.]])
    """
    options = check_options(
        "cached",
        layout,
        causal,
        window,
        scale,
        softcap,
        0.0,
        check_finite,
        backend,
        return_max,
        check_slots,
    )
    if cache_lens is None:
        raise TypeError("cache_lens must be an int or one per sequence, got None")
    inputs = {"q": q, "k": k_cache, "v": v_cache}
    if not mask is bias is sinks is alibi_slopes is None:
        inputs |= present(mask=mask, bias=bias, sinks=sinks, alibi_slopes=alibi_slopes)
    if k_new is not None:
        inputs["k_new"] = k_new
    if v_new is not None:
        inputs["v_new"] = v_new
    if not k_scale is v_scale is None:
        inputs |= present(k_scale=k_scale, v_scale=v_scale)
        numbers = isinstance(k_scale, int | float) and isinstance(v_scale, int | float)
        if numbers and k_new is not None and v_new is None and k_scale != v_scale:
            raise ValueError(
                f"without v_new, k_scale and v_scale must be equal, got {k_scale} and {v_scale}"
            )
    if key_indices is not None or key_block != 1:
        options, inputs = select_keys(options, inputs, key_indices, key_block)
    indices = {"cache_lens": cache_lens}
    if cu_seqlens_q is not None:
        indices["cu_seqlens_q"] = cu_seqlens_q
    if block_table is not None:
        indices["block_table"] = block_table
    framework, call = accept_call(options, inputs, indices, None)
    if k_range is not None:
        add_ranges(call, {"k_range": k_range})
    if mask_mod is not None or score_mod is not None:
        call = framework.with_rules(call, mask_mod, score_mod, aligned=True)
    return run_call(framework, call, return_lse, lse_base)


def merge(outs: Sequence[A], lses: Sequence[A], *, lse_base: float = math.e) -> tuple[A, A]:
    """Combine results over disjoint sets of keys into the result over their union.

    Args:
        outs: the parts' outputs, each `(..., Dv)`. A sink must belong to exactly one part.
        lses: their log-sum-exps, each `(...)`; -inf marks an empty part.
        lse_base: the base of `lses` and of the result, `math.e` or 2.

    >>> import numpy as np
    >>> merge([np.array([[1.0]]), np.array([[3.0]])], [np.zeros(1), np.zeros(1)], lse_base=2)
    (array([[2.]]), array([1.]))
    """
    unit = lse_unit(lse_base)
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, (list, tuple)):
            raise TypeError(f"{name} must be a list of arrays, got {type(parts).__name__}")
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs and lses must be equally long and not empty, got {len(outs)} and {len(lses)}"
        )
    framework = framework_of(outs[0])
    outs, lses = accept_parts(framework, "outs", outs), accept_parts(framework, "lses", lses)
    check_parts(framework, outs, lses)
    return merge_parts(framework, outs, lses, unit)


def given_offsets(q_offset: Any, k_offset: Any) -> Arrays:
    offsets = {} if q_offset is None else {"q_offset": q_offset}
    if k_offset is not None and (type(k_offset) is not int or k_offset != 0):
        offsets["k_offset"] = k_offset
    return offsets


def select_keys(
    options: Options, inputs: Arrays, key_indices: Array, key_block: Any
) -> tuple[Options, Arrays]:
    """The options and inputs of a call, with these two arguments."""
    key_block = within("key_block", key_block, 1, MAX_LENGTH)
    if key_indices is None:
        raise ValueError(f"key_block={key_block} needs key_indices")
    return options._replace(key_block=key_block), inputs | {"key_indices": key_indices}


def accept_call(
    options: Options, inputs: Arrays, indices: Arrays, seed: Any
) -> tuple[Framework, Call]:
    framework = framework_of(inputs["q"])
    if not framework.owns_all(inputs.values()):
        inputs = accept_inputs(framework, inputs, options.kind)
    if options.dropout:
        inputs["seed"] = framework.seed(seed, inputs["q"])
    return framework, Call(options, inputs, indices)


def run_call(framework: Framework, call: Call, return_lse: Any, lse_base: Any) -> Any:
    if return_lse is False and lse_base is math.e and not call.options.return_max:
        return framework.attend(call, "out")["out"]
    unit, return_lse = lse_unit(lse_base), flag("return_lse", return_lse)
    outputs = framework.attend(call, "lse" if return_lse else "out")
    return results(framework, call.options, outputs, unit if return_lse else None)


def results(framework: Framework, options: Options, outputs: Arrays, unit: float | None) -> Any:
    """What a user gets: `out`, then the lse in this `unit` if there is one, then the maximum."""
    if unit is None and not options.return_max:
        return outputs["out"]
    lse = [] if unit is None else [convert_lse(framework, outputs["lse"], unit)]
    largest = [framework.detach(outputs["max"])] if options.return_max else []
    return outputs["out"], *lse, *largest


def lse_unit(lse_base: Any) -> float:
    """The factor that takes a natural logarithm to this base."""
    scalar = isinstance(lse_base, (int, float)) or getattr(lse_base, "ndim", 0) == 0
    if not scalar or (lse_base != math.e and lse_base != 2):
        raise ValueError(f"lse_base must be math.e or 2, got {lse_base!r}")
    return 1 / math.log(2) if lse_base == 2 else 1.0
