"""The function that a model's attention layers call."""

from typing import Any

import torch
from torch import Tensor

import tilewise
from tilewise.arrays.torch.devices import why_unserved
from tilewise.arrays.torch.snapshots import snapshot
from tilewise.problem.shapes import MAX_HEAD_SIZE
from tilewise.transformers.cache_step import attend_on_step, check_servable
from tilewise.transformers.fallback import Visibility, fall_back
from tilewise.transformers.keywords import UNRELATED_KEYWORDS, code_of
from tilewise.transformers.mask import LazyMask, plain
from tilewise.transformers.packing import Packing, is_tower, packing_of
from tilewise.transformers.structure import Structure

_VARLEN_OPTIONS = {"causal", "window", "scale", "softcap", "dropout", "sinks"}


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    indices: Tensor | None = None,
    output_attentions: bool | None = None,
    cache_step: Any = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Attention with the signature of transformers' `AttentionInterface`.

    A call that tilewise cannot serve goes to `sdpa`, or to the model's eager attention if it has
    an option that `sdpa` lacks.

    Args:
        module: the layer, for its `training`, `is_causal`, `is_decoder`, `config` and class.
        query: `(B, Hq, Sq, D)`.
        key: `(B, Hkv, Sk, D)`.
        value: `(B, Hkv, Sk, Dv)`.
        attention_mask: boolean or additive, `(B, 1 or Hq, Sq, Sk)`. As in eager attention, a mask
            has the last word: `is_causal` and `sliding_window` count only without one, and the
            window only in a layer that has no eager attention function.
        position_bias: added to the scores.
        s_aux, sinks: two names for the sinks: `(Hq,)`, or `(B, Hq, Sq, 1)` for one a query.
        cu_seq_lens_q, cu_seq_lens_k: the offsets of packed sequences in the `B * S` rows. In a
            model, they apply only to the self-attention of the text whose rows they count.
        indices: `(B, Sq, n)` or `(B, Hq, Sq, n)`, the keys that each query may see; -1 is none.
        output_attentions: sends the call to the model's eager attention.
        cache_step: a step of a `KVCache`, which then stores and supplies the keys and values.
        others: ignored, unless the model's eager attention reads one, which then gets the call.
            Those of paged and block-sparse kernels raise `ValueError`.

    Returns:
        `out`, contiguous `(B, Sq, Hq, Dv)`, and the weights if eager attention ran, else None.

    >>> q = k = torch.zeros(1, 1, 3, 8)
    >>> v = torch.tensor([1.0, 2.0, 3.0]).view(1, 1, 3, 1)
    >>> attention_forward(torch.nn.Module(), q, k, v, None, is_causal=True)[0].flatten()
    tensor([1.0000, 1.5000, 2.0000])
    """
    code = code_of(type(module))
    options: dict[str, Any]
    if not code.has_sinks:
        sinks = None
    if dropout and not module.training:
        dropout = 0.0
    # A vision tower gets the model's keywords too, but its keys are not kept.
    if cache_step is not None and not is_tower(module):
        causal = attention_mask is not None or _band(module, is_causal, None)["causal"]
        unserved = {name: others.get(name) for name in code.unserved}
        unserved |= {
            "position_bias": position_bias,
            "indices": indices if code.has_indices else None,
        }
        unserved |= {"dropout": dropout or None, "output_attentions": output_attentions or None}
        options = {"scale": scaling, "softcap": softcap, "sinks": sinks if s_aux is None else s_aux}
        options["window"] = None if code.eager else sliding_window
        check_servable(module, causal, unserved, options["sinks"])
        qkv, positions = (query, key, value), others.get("position_ids")
        return attend_on_step(cache_step, module, qkv, attention_mask, positions, options), None

    batch, _, q_len, head_size = query.shape
    _, _, k_len, value_size = value.shape
    one_query = type(q_len) is int and q_len == 1  # a tracer's sizes are no ints
    if attention_mask is not None:
        visibility, cu_seqlens = _read(attention_mask, batch, q_len, k_len)
    else:
        window = None if code.eager else sliding_window  # a model puts its window in the mask
        bare = one_query and window is None
        visibility, cu_seqlens = {} if bare else _band(module, is_causal, window), None
    packing = selected = None
    if cu_seqlens is not None:
        packing = Packing(cu_seqlens, cu_seqlens, exact=True)
    elif not cu_seq_lens_q is cu_seq_lens_k is None:
        offsets = cu_seq_lens_q, cu_seq_lens_k
        packing = packing_of(module, query, key, attention_mask, offsets, code.has_offsets)
    if indices is not None and code.has_indices:
        selected = _selected(indices, k_len)

    reason = why_unserved(query)
    if not (0 < head_size <= MAX_HEAD_SIZE and 0 < value_size <= MAX_HEAD_SIZE):
        reason = f"tilewise serves head sizes from 1 to {MAX_HEAD_SIZE}"
    if output_attentions:
        reason = "tilewise cannot serve output_attentions"
    for name in others:
        if name in code.unserved and others[name] is not None and name not in UNRELATED_KEYWORDS:
            reason = f"tilewise cannot serve {name}"
            if name not in code.eager_only:
                raise ValueError(f"{reason}; use attn_implementation='sdpa'")
    if reason:
        keywords = {x: y for x, y in others.items() if x not in UNRELATED_KEYWORDS}
        keywords |= {"scaling": scaling, "dropout": dropout, "softcap": softcap, "s_aux": s_aux}
        keywords |= {"position_bias": position_bias, "sliding_window": sliding_window}
        keywords |= {"sinks": sinks, "output_attentions": output_attentions or None}
        hidden = Visibility(attention_mask, visibility, packing, selected)
        return fall_back(reason, code, module, (query, key, value), hidden, keywords)

    options = {"scale": scaling, **visibility}
    if "mask" in options and torch.is_grad_enabled():  # its owner may refill it, as with `sdpa`
        options["mask"] = snapshot(options["mask"])
    if softcap or dropout:
        options |= {"softcap": softcap, "dropout": dropout}
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if selected is not None:
        _restrict(options, selected)
    if (sinks := sinks if s_aux is None else s_aux) is not None:
        if sinks.ndim == 4:
            return _attend_with_query_sinks(query, key, value, packing, options, sinks), None
        options["sinks"] = sinks
    if one_query and packing is None:  # then both layouts are one, and one transpose will do
        return tilewise.attention(query, key, value, **options).transpose(1, 2), None
    return _attend(query, key, value, packing, options), None


def _band(module: torch.nn.Module, causal: bool | None, window: int | None) -> dict[str, Any]:
    if causal is None:  # eager never reads the flag, and BridgeTower sets it in an encoder
        causal = getattr(module, "is_causal", False) and getattr(module, "is_decoder", True)
    if window is None:
        return {"causal": bool(causal)}
    return {"causal": bool(causal), "window": (window - 1, window - 1)}


def _read(mask: Tensor, batch: int, q_len: int, k_len: int) -> Structure:
    if isinstance(mask, LazyMask):
        structure = mask.contents.structure(batch, q_len, k_len)
        return Structure({"bias": plain(mask)}) if structure is None else structure
    if mask.is_floating_point():
        return Structure({"bias": mask})
    if mask.dtype is not torch.bool:
        raise TypeError(f"a layer's attention_mask must hold booleans or floats, got {mask.dtype}")
    return Structure({"mask": mask})


def _attend(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing | None, options: dict[str, Any]
) -> Any:
    """Attention from `(B, H, S, D)` to `(B, S, H, D)`, within the packed sequences if any."""
    # The result has the layout of the inputs, so these views save a copy of it.
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if packing is not None:
        if packing.exact and all(name in _VARLEN_OPTIONS for name in options):
            rows = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
            out = tilewise.varlen_attention(*rows, *packing[:2], **options)
            return out.unflatten(0, q.shape[:2])
        if "bias" in options:  # which is dense already
            _restrict(options, packing.mask(query, key))
        else:
            options = options | packing.rule(query, key, options)
    return tilewise.attention(q, k, v, layout="bshd", **options)


def _attend_with_query_sinks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: Packing | None,
    options: dict[str, Any],
    sinks: Tensor,
) -> Any:
    """A sink for each query is a second set of keys, whose lse is the sink and values are 0."""
    out, lse = _attend(query, key, value, packing, options | {"return_lse": True})
    sink_lse = sinks.squeeze(3).transpose(1, 2).to(lse.dtype).expand_as(lse)
    return tilewise.merge([out, torch.zeros_like(out)], [lse, sink_lse])[0]


def _restrict(options: dict[str, Any], visible: Tensor) -> None:
    options["mask"] = visible & options["mask"] if "mask" in options else visible


def _selected(indices: Tensor, k_len: int) -> Tensor:
    # An extra slot at each end takes the indices that name no key.
    slots = indices.new_zeros((*indices.shape[:-1], k_len + 2), dtype=torch.bool)
    chosen = slots.scatter_(-1, indices.long().clamp(-1, k_len) + 1, True)[..., 1:-1]
    return chosen[:, None] if indices.ndim == 3 else chosen
