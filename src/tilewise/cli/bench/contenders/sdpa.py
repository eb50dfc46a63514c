"""torch's `scaled_dot_product_attention`: the plain call, and the rewrites that speed it up."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from tilewise.cli.bench.arrays import Array, Attend, Put
from tilewise.cli.bench.contenders import decoding
from tilewise.cli.bench.contenders.contender import (
    Build,
    BuildLoop,
    Contender,
    DecodeLoop,
    SingleCall,
)
from tilewise.cli.bench.frameworks import Torch
from tilewise.cli.bench.inputs import Inputs
from tilewise.cli.bench.workload import Lengths, Workload

COLUMN = "SDPA"
BLOCK = 32  # queries in a block of the windowed form
# A large plain call is not timed if it computes this many times the work of a rewrite.
WASTE, LARGE_FLOPS = 5, 1e9

Form = tuple[str, Workload, Build]


def contenders(w: Workload) -> Iterator[Contender]:
    """Every form that may be the fastest on a CPU."""
    if w.layers:
        for name, loop in _decode_loops(w):
            yield DecodeLoop(COLUMN, name, w, loop, framework=Torch())
        return
    if w.derivative:  # the fused kernel has neither a tangent nor a second derivative
        yield SingleCall(COLUMN, "math kernel", w, partial(plain, sdpa=_math), framework=Torch())
        return
    if w.latent:  # the plain call would copy the cache for each head
        whole = replace(w, dim_v=None)  # the fused kernel needs equal head sizes
        folded = partial(plain, sdpa=_folded)
        yield SingleCall(COLUMN, "folded, whole rows as values", whole, folded, framework=Torch())
        yield SingleCall(COLUMN, "two matmuls", w, lambda *_: _two_matmuls, framework=Torch())
        return
    forms = list(rewrites(w))
    dense = replace(w, causal=False, window=None, mask=None, shortest=None)
    skips_work = any(build in (_loop, _blocks) for *_, build in forms)
    if not (skips_work and w.flops > LARGE_FLOPS and dense.flops > WASTE * w.flops):
        forms.insert(0, plain_form(w))
    yield from (SingleCall(COLUMN, *form, framework=Torch()) for form in forms)


def plain_form(w: Workload) -> Form:
    """The one call that users make today. A packed batch arrives already padded."""
    if w.layout != "packed":
        return "plain", w.eased(), plain
    shortest = None if w.causal else w.shortest  # causal rows never see the padding after them
    return "padded batch", replace(w.eased("bhsd"), shortest=shortest), plain


def rewrites(w: Workload) -> Iterator[Form]:
    """The forms that may beat the plain call on this workload."""
    w = w.eased()
    if w.value_dim < w.dim:  # the fused kernel needs equal head sizes
        name, padded, _ = plain_form(replace(w, dim_v=None))
        yield f"{name}, values padded", padded, plain
    if w.bias or w.alibi:
        return
    if w.group > 1 and w.rows < w.keys:
        yield "groups folded into rows", w, partial(plain, sdpa=_folded)
    if w.window:
        if w.causal and w.rows == w.keys and not (w.shortest or w.mask) and not w.cached:
            w = w.eased("bhsd")
            yield "overlapping blocks", w, _blocks
            if w.group > 1:
                yield "overlapping blocks, folded", w, partial(_blocks, sdpa=_folded)
    elif w.mask == "documents":
        if w.rows == w.keys:
            yield "loop over documents", w.documents_packed(), _loop
    elif w.layout == "packed":
        yield "loop over sequences", w, _loop
    elif w.shortest and (not w.causal or (w.cached and w.rows == 1)):
        yield "loop over sequences", w.eased(None if w.cached else "bhsd"), _loop


def _decode_loops(w: Workload) -> Iterator[tuple[str, BuildLoop]]:
    for name, sdpa in ("plain", _grouped), ("groups folded into rows", _folded):
        if not w.append:
            yield name, partial(decoding.views, sdpa)
        elif w.batch == 1:
            yield name, partial(decoding.torch_single, sdpa)
        else:
            yield name, partial(decoding.torch_batch, partial(_masked, sdpa))
    if w.batch > 1:
        yield "loop over sequences", partial(decoding.torch_batch, lambda n, _: _one_by_one(n))


def plain(inputs: Inputs, put: Put, sdpa: Attend = scaled_dot_product_attention) -> Attend:
    w = inputs.workload
    rules_only = not (w.window or w.mask or w.shortest or w.bias or w.alibi)
    is_causal = w.causal and rules_only and w.rows == w.keys and sdpa is not _folded
    mask = None if is_causal else _additive_mask(inputs, put)
    call = partial(sdpa, is_causal=is_causal, dropout_p=w.dropout, enable_gqa=w.group > 1)
    if w.layout in ("bhsd", "cache") and not (w.bias and w.train):
        return partial(call, attn_mask=mask) if not w.bias else lambda *x, bias: call(*x, mask)

    def attend(q: Array, k: Array, v: Array, bias: Array = None) -> Array:
        scores = mask if bias is None or not w.train else bias if mask is None else bias + mask
        if w.layout == "bhsd":
            return call(q, k, v, scores)
        return call(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scores).transpose(1, 2)

    return attend


def _additive_mask(inputs: Inputs, put: Put) -> Array:
    """Everything fixed that is added to the scores, in the smallest shape that broadcasts."""
    w, dtype = inputs.workload, inputs.operands["q"].dtype
    sequences = range(w.batch if w.shortest else 1)
    terms = [put(inputs.operands["bias"])] if w.bias and not w.train else []
    if any(first.any() or (stop < w.keys).any() for first, stop in map(w.spans, sequences)):
        rows = None if w.causal or w.window or w.mask == "documents" else 1
        visible = put(np.stack([w.visible(b)[None, :rows] for b in sequences]))
        terms.append(torch.where(visible, 0.0, -torch.inf).to(getattr(torch, w.dtype)))
    if inputs.slopes is not None:
        positions = np.stack([w.positions(b) for b in sequences])[:, None, :, None]
        distance = abs(positions - np.arange(w.keys))
        # Padding makes all distances large, and half precision would round their terms alike.
        dtype = np.promote_types(dtype, np.float32) if w.shortest and not w.cached else dtype
        terms.append(put((-inputs.slopes[:, None, None] * distance).astype(dtype)))
    return sum(terms[1:], terms[0]) if terms else None


_grouped = partial(scaled_dot_product_attention, enable_gqa=True)


def _math(*arguments: Array, **options: Any) -> Array:
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(*arguments, **options)


def _folded(
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    **_: object,
) -> Array:
    """SDPA with the query heads of a group as rows of one head, so that K and V are read once."""
    (batch, heads, rows, dim), kv_heads = q.shape, k.shape[1]
    if attn_mask is not None and attn_mask.shape[2] > 1:
        attn_mask = attn_mask.repeat(1, 1, heads // kv_heads, 1)
    q = q.reshape(batch, kv_heads, -1, dim)
    out = scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, scale=scale)
    return out.reshape(batch, heads, rows, -1)


def _two_matmuls(q: Array, k: Array, v: Array) -> Array:
    """For one query that sees every key. The query heads of a group are the rows of a matrix."""
    rows = q.reshape(*k.shape[:2], -1, q.shape[3]) * q.shape[3] ** -0.5
    return ((rows @ k.mT).softmax(-1) @ v).reshape(*q.shape[:3], -1)


def _masked(sdpa: Attend, lengths: Lengths, q: Array) -> Attend:
    """One call over the keys up to the longest length. The mask is built outside the timing."""
    longest = max(lengths)
    visible = torch.arange(longest) < torch.tensor(lengths)[:, None, None, None]
    mask = torch.where(visible, 0.0, -torch.inf).to(q.dtype)

    def attend(q: Array, k: Array, v: Array, scale: float | None) -> Array:
        return sdpa(q, k.narrow(2, 0, longest), v.narrow(2, 0, longest), mask, scale=scale)

    return attend


def _one_by_one(lengths: Lengths, sdpa: Attend = _folded) -> Attend:
    """One call for each sequence of a batch, over its own keys."""

    def attend(*qkv: Array, **options: object) -> Array:
        sequences = zip(*(x.split(1) for x in qkv), lengths, strict=True)
        return torch.cat(
            [sdpa(q, k.narrow(2, 0, n), v.narrow(2, 0, n), **options) for q, k, v, n in sequences]
        )

    return attend


def _loop(inputs: Inputs, put: Put) -> Attend:
    """One call for each sequence of a pack, or of a batch whose queries see all their keys."""
    w, lengths = inputs.workload, inputs.workload.k_lens.tolist()
    if w.layout != "packed":
        sdpa = _folded if w.group > 1 else scaled_dot_product_attention
        return partial(_one_by_one(lengths, sdpa), dropout_p=w.dropout)
    sdpa = partial(_grouped, is_causal=w.causal, dropout_p=w.dropout)

    def packed(*qkv: Array) -> Array:
        sequences = zip(*(x[None].transpose(1, 2).split(lengths, 2) for x in qkv), strict=True)
        return torch.cat([sdpa(*sequence)[0].transpose(0, 1) for sequence in sequences])

    return packed


def _blocks(inputs: Inputs, put: Put, sdpa: Attend = scaled_dot_product_attention) -> Attend:
    """A causal window as a batch of query blocks, each over a view of the keys that it sees."""
    w, window = inputs.workload, inputs.workload.window or 0
    spare = -w.keys % BLOCK  # rows that fill up the last block
    p = np.arange(w.keys + spare).reshape(-1, 1, BLOCK, 1)
    t = p[:, :, :1] - window + np.arange(window + BLOCK)
    visible = (t >= 0) & (p - window < t) & (t <= p)
    mask = put(np.where(visible, 0, -np.inf).astype(inputs.operands["q"].dtype))

    def overlapping(x: Array) -> Array:  # -> (blocks, batch * heads, window + BLOCK, size)
        x = pad(x.flatten(0, 1), (0, 0, window, spare))
        return x.unfold(1, window + BLOCK, BLOCK).permute(1, 0, 3, 2)

    def attend(q: Array, k: Array, v: Array) -> Array:
        q = pad(q, (0, 0, 0, spare)) if spare else q
        blocks = q.flatten(0, 1).unflatten(1, (-1, BLOCK)).transpose(0, 1)
        out = sdpa(blocks, overlapping(k), overlapping(v), mask, w.dropout, enable_gqa=w.group > 1)
        return out.transpose(0, 1).reshape(*q.shape[:3], -1)[:, :, : w.keys]

    return attend
