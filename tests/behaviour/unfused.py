"""Attention as separate PyTorch operations.

In the inputs' dtype it is the yardstick for rounding error; in float64, with autograd, it is the
oracle for gradients.
"""

import math

import numpy as np
import torch

from tilewise.problem.dropout import keep_mask
from tilewise.rules.pairwise import call_on_tensors


def unfused(q, k, v, **options):
    """`(out, lse)` for q `(B, Hq, Sq, D)` and k, v `(B, Hkv, Sk, *)`, computed in q's dtype."""
    k = k.expand(max(len(k), len(v)), -1, -1, -1)
    weights, lse = unfused_weights(q, k, **options)
    out = weights @ v.to(q.dtype).repeat_interleave(q.shape[1] // v.shape[1], dim=1)
    return out, lse.expand(out.shape[:-1]) / math.log(options.get("lse_base", math.e))


def unfused_weights(q, k, **options):
    """The weights `(B, Hq, Sq, Sk)` after dropout, and the natural lse."""
    option, dtype = options.get, q.dtype
    k = k.to(dtype).repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    p, t = _positions(q, k, options)

    def per_head(name):
        x = torch.as_tensor(option(name), dtype=torch.float64)
        return x if x.ndim == 4 else x[..., None, None]

    scores = q @ k.mT * option("scale", q.shape[-1] ** -0.5)
    if option("softcap"):
        scores = option("softcap") * torch.tanh(scores / option("softcap"))
    if "alibi_slopes" in options:
        scores = scores - (per_head("alibi_slopes") * (p - t).abs()).to(dtype)
    if "bias" in options:
        scores = scores + option("bias").to(dtype)
    seen = visible(q, k, options)
    if "score_mod" in options:
        scores, seen = torch.broadcast_tensors(scores, seen)
        changed = _call(option("score_mod"), seen, p, t, scores[seen])
        scores = scores.index_put((seen,), changed.to(dtype))
    scores = torch.where(seen, scores, -math.inf)

    # The sink is one more column. Where a row is empty, that column takes all of its weight.
    sink = per_head("sinks") if "sinks" in options else torch.tensor(-math.inf)
    sink = sink.to(dtype).expand(*scores.shape[:-1], 1)
    empty = (scores == -math.inf).all(-1, keepdim=True) & (sink == -math.inf)
    scores = torch.cat([scores, torch.where(empty, 0, sink)], dim=-1)
    weights = scores.softmax(-1)[..., :-1]
    lse = torch.where(empty[..., 0], -math.inf, scores.logsumexp(-1))

    if rate := option("dropout"):
        batch = max(len(q), len(k))
        sequence, head = np.arange(batch)[:, None, None, None], np.arange(q.shape[1])[:, None, None]
        keep = keep_mask(rate, option("seed"), sequence, head, p.numpy(), t.numpy())
        weights = weights * torch.from_numpy(keep) / (1 - rate)
    return weights, lse


def visible(q, k, options):
    """Whether each query sees each key: `(B or 1, Hq, Sq, Sk)`."""
    p, t = _positions(q, k, options)
    window = options.get("window", (None, None))
    left, right = (window - 1, 0) if isinstance(window, int) else window
    rules = [
        options.get("mask", True),
        options.get("bias", 0) != -math.inf,
        not options.get("causal") or t <= p,
        left is None or t >= p - left,
        right is None or t <= p + right,
    ]
    i, j = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    for name, index in ("q_range", i), ("k_range", j):
        start, stop = options.get(name, (None, None))
        rules.append(start is None or index >= _per_sequence(start))
        rules.append(stop is None or index < _per_sequence(stop))
    if "key_indices" in options:
        rules.append(_listed(options["key_indices"], j // options.get("key_block", 1), q.shape[1]))
    result = torch.ones(1, *q.shape[1:3], k.shape[2], dtype=torch.bool)
    for rule in rules:
        result = result & rule
    if "mask_mod" in options:
        result = result.expand(max(len(q), len(k)), -1, -1, -1)
        result = result.masked_scatter(result, _call(options["mask_mod"], result, p, t))
    return result


def _listed(entries, blocks, heads):
    """Whether each row's `entries` hold each of `blocks`."""
    entries = entries.long()[(None,) * (4 - entries.ndim)]
    flags = torch.zeros(*entries.shape[:3], len(blocks) + 1, dtype=torch.bool)
    flags = flags.scatter(3, entries.clamp(min=-1) + 1, True)[..., blocks + 1]
    return flags.repeat_interleave(heads // flags.shape[1], dim=1)


def _call(rule, pairs, p, t, *scores):
    """A rule's result for each of these pairs."""
    b, h, _, _ = pairs.nonzero(as_tuple=True)
    return call_on_tensors(rule, [*scores, b, h, *(x.expand_as(pairs)[pairs] for x in (p, t))])


def _positions(q, k, options):
    queries, keys = q.shape[2], k.shape[2]
    p = _per_sequence(options.get("q_offset", keys - queries)) + torch.arange(queries)[:, None]
    return p, _per_sequence(options.get("k_offset", 0)) + torch.arange(keys)


def _per_sequence(x):
    return torch.as_tensor(x).reshape(-1, 1, 1, 1)
