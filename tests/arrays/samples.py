"""Small calls for the tests of the frameworks. They share a head size, and so their kernels."""

import numpy as np
import torch

import tilewise

D = 8


def randn(*shape, dtype=torch.float64, grad=False, device="cpu"):
    return torch.randn(shape, dtype=dtype).to(device).requires_grad_(grad)


def qkv(*batch, queries=5, keys=7, **how):
    """Two query heads on one KV head."""
    return [randn(*batch, *rows, D, **how) for rows in ((2, queries), (1, keys), (1, keys))]


def learned(queries=5, keys=7, **how):
    """bias, sinks and alibi_slopes for `qkv`."""
    return [randn(*shape, **how) for shape in ((queries, keys), (2,), (2,))]


def everything(q, k, v, bias, sinks, slopes, **options):
    """A call in which every differentiable input reaches both results."""
    scores = {"bias": bias, "sinks": sinks, "alibi_slopes": slopes, "softcap": 5.0}
    return tilewise.attention(q, k, v, causal=True, return_lse=True, **scores, **options)


def loss(results):
    return sum(x.sin().sum() for x in (results if isinstance(results, tuple) else [results]))


def with_gradients(function, *inputs):
    """The results of `function`, then the gradients of `loss` for the inputs that need one."""
    results = function(*inputs)
    leaves = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    return results, torch.autograd.grad(loss(results), leaves)


def ruled(q, k, v, table, document, gain=0.5, **options):
    """A call with both rules. The tests share this one graph, and so its kernels."""

    def same_document(b, h, q_idx, kv_idx):
        return document[b, q_idx] == document[b, kv_idx]

    def relative(score, b, h, q_idx, kv_idx):
        return score + gain * table[h, q_idx - kv_idx]

    rules = {"mask_mod": same_document, "score_mod": relative}
    return tilewise.attention(q, k, v, causal=True, **rules, **options)


def spelled_out(q, k, v, table, document, gain=0.5, **options):
    """The same call with arrays for all pairs."""
    p, t = np.arange(k.shape[-2] - q.shape[-2], k.shape[-2])[:, None], np.arange(k.shape[-2])
    mask = (document[:, p] == document[:, t][:, None])[:, None]
    bias = gain * table[:, (p - t).clip(0)]
    return tilewise.attention(q, k, v, causal=True, mask=mask, bias=bias, **options)
