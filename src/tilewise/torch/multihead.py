"""The inference fast path of `nn.MultiheadAttention` and `nn.TransformerEncoder`.

That path bypasses `scaled_dot_product_attention`. Turning it off would change results: it takes
nested tensors, and the encoder returns zeros at padded positions only there.
"""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import linear

import tilewise
from tilewise.arrays.torch.devices import why_unserved
from tilewise.arrays.torch.snapshots import distinct

# torch's values for `mask_type`.
_PADDING = 1  # (batch, keys)
_MERGED = 2  # (batch, heads, queries, keys)


def serve(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, None]:
    """`aten::_native_multi_head_attention` on `(batch, tokens, embed_dim)`, or a `ValueError`."""
    if (reason := why_unserved(query)) is not None:
        raise ValueError(reason)
    if need_weights:
        raise ValueError("tilewise returns no attention weights; pass need_weights=False")
    if mask is not None and (query.is_nested or mask_type not in (_PADDING, _MERGED)):
        raise ValueError("tilewise takes only the masks that torch's own layers pass")

    # The layers pass one tensor three times, of which autocast makes three.
    inputs = [query] if query is key is value else [query, key, value]
    if query.is_nested:
        lengths = [len(x) for x in query.unbind()]
        inputs = [torch.cat(x.unbind()) for x in inputs]
    parts = zip(inputs, qkv_weight.chunk(len(inputs)), qkv_bias.chunk(len(inputs)), strict=True)
    q, k, v = (
        torch.unflatten(x, -1, (heads, embed_dim // heads))
        for part in parts
        for x in torch.split(linear(*part), embed_dim, -1)
    )
    if query.is_nested:
        out = tilewise.varlen_attention(q, k, v, [0, *itertools.accumulate(lengths)])
    else:
        if mask is not None:
            mask = distinct(mask) == 0  # on this path any other value hides a key, a finite one too
            mask = mask[:, None, None] if mask_type == _PADDING else mask
        out = tilewise.attention(q, k, v, mask=mask, layout="bshd")
    out = linear(out.flatten(-2), proj_weight, proj_bias)
    if query.is_nested:
        return torch.nested.as_nested_tensor(list(torch.split(out, lengths))), None
    return out, None
