"""torch's `scaled_dot_product_attention`: the plain call, and the rewrites that speed it up."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from tilewise.cli.bench.contenders import Build, Put
from tilewise.cli.bench.frameworks import Attend
from tilewise.cli.bench.inputs import Array, Inputs
from tilewise.cli.bench.workload import Workload

BLOCK = 32  # queries in a block of the windowed form

Form = tuple[str, Workload, Build]


def plain_form(w: Workload) -> Form:
    """The one call that users make today. A packed batch arrives already padded."""
    if w.layout != "packed":
        return "plain", w.eased(), plain
    shortest = None if w.causal else w.shortest  # causal rows never see the padding after them
    return "padded batch", replace(w.eased("bhsd"), shortest=shortest), plain


def rewrites(w: Workload) -> Iterator[Form]:
    """The forms that may beat the plain call on this workload."""
    w = w.eased()
    if w.group > 1 and w.rows < w.keys:
        yield "groups folded into rows", w, partial(plain, sdpa=_folded)
    if w.shortest and (w.cached or w.layout == "packed"):
        yield "loop over sequences", w, _loop
    if w.window and w.causal and w.rows == w.keys and w.keys % BLOCK == 0:
        yield "overlapping blocks", w, _blocks
        if w.group > 1:
            yield "overlapping blocks, folded", w, partial(_blocks, sdpa=_folded)
    if w.value_dim < w.dim:  # the fused kernel needs equal head sizes
        yield "values padded", replace(w, dim_v=None), plain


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
        # Behind padding all keys are far away, and half precision would round their terms alike.
        dtype = np.promote_types(dtype, np.float32) if w.shortest and not w.cached else dtype
        terms.append(put((-inputs.slopes[:, None, None] * distance).astype(dtype)))
    return sum(terms[1:], terms[0]) if terms else None


def _folded(q: Array, k: Array, v: Array, attn_mask: Array = None, **_: object) -> Array:
    """SDPA with the query heads of a group as rows of one head, so that K and V are read once."""
    batch, heads, rows, dim = q.shape
    if attn_mask is not None and attn_mask.shape[2] > 1:
        attn_mask = attn_mask.repeat(1, 1, heads // k.shape[1], 1)
    out = scaled_dot_product_attention(q.reshape(batch, k.shape[1], -1, dim), k, v, attn_mask)
    return out.reshape(batch, heads, rows, -1)


def _loop(inputs: Inputs, put: Put) -> Attend:
    """A packed batch, or single-token decode over caches of different lengths."""
    w, lengths = inputs.workload, inputs.workload.k_lens.tolist()
    sdpa = partial(scaled_dot_product_attention, is_causal=w.causal, enable_gqa=w.group > 1)

    def packed(*qkv: Array) -> Array:
        sequences = zip(*(x[None].transpose(1, 2).split(lengths, 2) for x in qkv), strict=True)
        return torch.cat([sdpa(*sequence)[0].transpose(0, 1) for sequence in sequences])

    def cached(*qkv: Array) -> Array:
        sequences = zip(*(x.split(1) for x in qkv), lengths, strict=True)
        return torch.cat([_folded(q, k[:, :, :n], v[:, :, :n]) for q, k, v, n in sequences])

    return cached if w.cached else packed


def _blocks(inputs: Inputs, put: Put, sdpa: Attend = scaled_dot_product_attention) -> Attend:
    """A causal window as a batch of query blocks, each over a view of the keys that it sees."""
    w, window = inputs.workload, inputs.workload.window or 0
    p = np.arange(w.keys).reshape(-1, 1, BLOCK, 1)
    t = p[:, :, :1] - window + np.arange(window + BLOCK)
    visible = (t >= 0) & (p - window < t) & (t <= p)
    mask = put(np.where(visible, 0, -np.inf).astype(inputs.operands["q"].dtype))

    def overlapping(x: Array) -> Array:  # -> (blocks, batch * heads, window + BLOCK, size)
        x = pad(x.flatten(0, 1), (0, 0, window, 0))
        return x.unfold(1, window + BLOCK, BLOCK).permute(1, 0, 3, 2)

    def attend(q: Array, k: Array, v: Array) -> Array:
        blocks = q.flatten(0, 1).unflatten(1, (-1, BLOCK)).transpose(0, 1)
        out = sdpa(blocks, overlapping(k), overlapping(v), mask, enable_gqa=w.group > 1)
        return out.transpose(0, 1).reshape(inputs.out_shape)

    return attend
