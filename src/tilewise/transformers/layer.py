"""The function that a model's attention layers call."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

import tilewise
from tilewise.problem.shapes import MAX_HEAD_SIZE
from tilewise.torch.devices import why_unserved
from tilewise.transformers.fallback import fall_back
from tilewise.transformers.keywords import REFUSED, UNRELATED_KEYWORDS, LayerCode, code_of
from tilewise.transformers.mask import LazyMask
from tilewise.transformers.packing import Packing, packing_of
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
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Attention with the signature of transformers' `AttentionInterface`.

    A call that tilewise cannot serve goes to `sdpa`, or to the model's eager attention if it has
    an option that `sdpa` lacks.

    Args:
        module: the layer, for its `training`, `is_causal`, `is_decoder` and `config`.
        query: `(B, Hq, Sq, D)`.
        key: `(B, Hkv, Sk, D)`.
        value: `(B, Hkv, Sk, Dv)`.
        attention_mask: boolean or additive, `(B, 1 or Hq, Sq, Sk)`. As in eager attention, a mask
            has the last word: `is_causal` and `sliding_window` count only without one.
        position_bias: added to the scores.
        s_aux, sinks: two names for the sinks: `(Hq,)`, or `(B, Hq, Sq, 1)` for one a query.
        cu_seq_lens_q, cu_seq_lens_k: the offsets of packed sequences in the `B * S` rows. In a
            model, they apply only to the self-attention of the text whose rows they count.
        indices: `(B, Sq, n)` or `(B, Hq, Sq, n)`, the keys that each query may see; -1 is none.
        output_attentions: sends the call to the model's eager attention.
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
    sinks = sinks if code.has_sinks else None
    dropout = dropout if dropout and module.training else 0.0
    if output_attentions is None:
        output_attentions = getattr(getattr(module, "config", None), "output_attentions", False)
    packing = selected = None
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        offsets = cu_seq_lens_q, cu_seq_lens_k
        packing = packing_of(module, query, key, attention_mask, offsets, code.has_offsets)
    if indices is not None and code.has_indices:
        selected = _selected(indices, key.shape[2])
    band: dict[str, Any] = {}
    if attention_mask is None:
        band = _band(module, is_causal, sliding_window)
    elif not (attention_mask.dtype.is_floating_point or attention_mask.dtype is torch.bool):
        raise TypeError(
            f"a layer's attention_mask must hold booleans or floats, got {attention_mask.dtype}"
        )

    if reason := _why_unserved(code, query, key, value, output_attentions, others):
        keywords = {x: y for x, y in others.items() if x not in UNRELATED_KEYWORDS}
        keywords |= {"scaling": scaling, "dropout": dropout, "softcap": softcap}
        keywords |= {"position_bias": position_bias, "s_aux": s_aux, "sinks": sinks}
        keywords |= {
            "sliding_window": sliding_window,
            "output_attentions": output_attentions or None,
        }
        visible = _dense(query, key, band, packing, selected)
        return fall_back(
            reason, code, module, (query, key, value), attention_mask, visible, keywords
        )

    options = {"scale": scaling, "softcap": softcap, "dropout": dropout, **band}
    if attention_mask is not None:
        visibility, cu_seqlens = _read(attention_mask, query.shape[2], key.shape[2])
        options |= visibility
        if cu_seqlens is not None and packing is None:
            cu_seqlens = torch.as_tensor(cu_seqlens, device=query.device)
            packing = Packing(cu_seqlens, cu_seqlens, exact=True)
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if selected is not None:
        _restrict(options, selected)

    options["sinks"] = sinks = sinks if s_aux is None else s_aux
    if sinks is None or sinks.ndim < 4:
        return _attend(query, key, value, packing, options), None
    # A sink for each query is a second set of keys, whose lse is the sink and whose values are 0.
    out, lse = _attend(query, key, value, packing, options | {"sinks": None, "return_lse": True})
    sink_lse = sinks.squeeze(3).transpose(1, 2).to(lse.dtype).expand_as(lse)
    return tilewise.merge([out, torch.zeros_like(out)], [lse, sink_lse])[0], None


def _why_unserved(
    code: LayerCode,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output_attentions: Any,
    others: dict[str, Any],
) -> str | None:
    for name in REFUSED + code.eager_only:
        if others.get(name) is not None and name not in UNRELATED_KEYWORDS:
            if name in code.eager_only:
                return f"tilewise cannot serve {name}"
            raise ValueError(f"tilewise cannot serve {name}; use attn_implementation='sdpa'")
    if output_attentions:
        return "tilewise cannot serve output_attentions"
    if not (0 < query.shape[3] <= MAX_HEAD_SIZE and 0 < value.shape[3] <= MAX_HEAD_SIZE):
        return f"tilewise serves head sizes from 1 to {MAX_HEAD_SIZE}"
    return why_unserved(query)


def _band(module: torch.nn.Module, causal: bool | None, window: int | None) -> dict[str, Any]:
    if causal is None:  # eager never reads the flag, and BridgeTower sets it in an encoder
        causal = getattr(module, "is_causal", False) and getattr(module, "is_decoder", True)
    if window is None:
        return {"causal": bool(causal)}
    return {"causal": bool(causal), "window": (window - 1, window - 1)}


def _read(mask: Tensor, q_len: int, k_len: int) -> Structure:
    if isinstance(mask, LazyMask):
        if not is_compiling():
            contents = mask.contents
            request = contents.request
            if contents.untouched and request.q_length == q_len and request.kv_length == k_len:
                return contents.structure
        mask = mask.view(mask.shape)  # any operator gives a plain tensor
    return Structure({"bias" if mask.is_floating_point() else "mask": mask})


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
        # A bias or a mask is indexed by the rows of the batch, so the sequences become a mask too.
        _restrict(options, _dense(query, key, {}, packing, None))
    return tilewise.attention(q, k, v, layout="bshd", **options)


def _restrict(options: dict[str, Any], visible: Tensor | None) -> None:
    options["mask"] = visible & options["mask"] if "mask" in options else visible


def _dense(
    query: Tensor,
    key: Tensor,
    band: dict[str, Any],
    packing: Packing | None,
    selected: Tensor | None,
) -> Tensor | None:
    """The booleans `(B or 1, H or 1, Sq, Sk)` that these three allow; None for every key."""
    batch, q_len, k_len = query.shape[0], query.shape[2], key.shape[2]
    options = {} if selected is None else {"mask": selected}
    if packing is not None:
        q_ids, k_ids = packing.sequence_ids(batch, q_len, k_len)
        _restrict(options, q_ids[:, None, :, None] == k_ids[:, None, None, :])
    if band.get("causal") or "window" in band:
        positions = torch.arange(q_len, device=query.device).view(1, 1, -1, 1) + (k_len - q_len)
        ahead = torch.arange(k_len, device=query.device) - positions
        if band["causal"]:
            _restrict(options, ahead <= 0)
        if "window" in band:
            _restrict(options, ahead.abs() <= band["window"][0])
    return options.get("mask")


def _selected(indices: Tensor, k_len: int) -> Tensor:
    # An extra slot at each end takes the indices that name no key.
    slots = indices.new_zeros((*indices.shape[:-1], k_len + 2), dtype=torch.bool)
    chosen = slots.scatter_(-1, indices.long().clamp(-1, k_len) + 1, True)[..., 1:-1]
    return chosen[:, None] if indices.ndim == 3 else chosen
