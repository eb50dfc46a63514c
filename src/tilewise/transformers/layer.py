"""The function that a model's attention layers call."""

from typing import Any

import torch
from torch import Tensor

import tilewise
from tilewise.arrays.torch.devices import why_unserved
from tilewise.arrays.torch.snapshots import snapshot
from tilewise.problem.shapes import MAX_HEAD_SIZE
from tilewise.transformers.cache_step import attend_on_step, check_servable, note_encoder
from tilewise.transformers.fallback import Visibility, fall_back
from tilewise.transformers.keywords import (
    UNRELATED_KEYWORDS,
    LayerCode,
    code_of,
    collecting_weights,
)
from tilewise.transformers.mask import LazyMask, plain
from tilewise.transformers.packing import Packing, is_tower, packing_of
from tilewise.transformers.selection import mask_for_blocks, selection_of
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
    block_indices: Tensor | None = None,
    output_attentions: bool | None = None,
    cache_step: Any = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Attention with the signature of transformers' `AttentionInterface`.

    A call that tilewise cannot serve goes to `sdpa`, or to the model's eager attention if it has
    an option that `sdpa` lacks.

    Args:
        module: the layer. Its `training`, `is_causal`, `is_decoder`, `config` and class are read.
        query: `(B, Hq, Sq, D)`.
        key: `(B, Hkv, Sk, D)`.
        value: `(B, Hkv, Sk, Dv)`.
        attention_mask: boolean or additive, `(B, 1 or Hq, Sq, Sk)`. As in eager attention, a mask
            overrides `is_causal` and `sliding_window`. Even without a mask, `sliding_window` is
            used only in a layer that has no eager attention function.
        position_bias: added to the scores.
        s_aux, sinks: two names for the sinks: `(Hq,)`, or `(B, Hq, Sq, 1)` for one for each query.
        cu_seq_lens_q, cu_seq_lens_k: the offsets of packed sequences in the `B * S` rows. In a
            model, they apply only to the self-attention of the text whose rows they count.
        indices: `(B, Sq, n)` or `(B, Hq, Sq, n)`, the keys that each query may see; -1 is none.
        block_indices: `(B, Hkv, Sq, n)`, likewise for blocks of `module.indexer.block_size` keys.
            Without a mask, the call is causal, and `cache_position` says where its queries are.
        output_attentions: whether to compute the weights too.
        cache_step: a step of a `KVCache`, which then stores and supplies the keys and values.
        others: ignored, unless the model's eager attention reads one, which then gets the call.
            Those of paged kernels raise `ValueError`.

    Returns:
        `out`, contiguous `(B, Sq, Hq, Dv)`, and the weights `(B, Hq, Sq, Sk)` or None.

    >>> q = k = torch.zeros(1, 1, 3, 8)
    >>> v = torch.tensor([1.0, 2.0, 3.0]).view(1, 1, 3, 1)
    >>> attention_forward(torch.nn.Module(), q, k, v, None, is_causal=True)[0].flatten()
    tensor([1.0000, 1.5000, 2.0000])
    """
    code = code_of(type(module))
    if s_aux is not None or not code.has_sinks:
        sinks = s_aux
    if not code.has_indices:
        indices = None
    if dropout and not module.training:
        dropout = 0.0
    output_attentions = output_attentions or collecting_weights()
    window = None if code.eager else sliding_window  # a model puts its window in the mask
    unserved = [x for x in others if x in code.unserved and others[x] is not None]
    unserved = [name for name in unserved if name not in UNRELATED_KEYWORDS]

    # A vision tower gets the model's keywords too, but its keys are not kept.
    if cache_step is not None and is_tower(module):
        note_encoder(cache_step)
    elif cache_step is not None:
        arrays = {"position_bias": position_bias, "cu_seq_lens_q": cu_seq_lens_q}
        arrays |= {"indices": indices, "block_indices": block_indices}
        unserved += [name for name, x in arrays.items() if x is not None]
        unserved += ["dropout"] * bool(dropout) + ["output_attentions"] * bool(output_attentions)
        causal = attention_mask is not None or _band(module, is_causal, None)["causal"]
        check_servable(module, causal, unserved, sinks)
        given = {"scale": scaling, "softcap": softcap, "sinks": sinks, "window": window}
        qkv, positions = (query, key, value), others.get("position_ids")
        return attend_on_step(cache_step, module, qkv, attention_mask, positions, given), None

    batch, _, q_len, head_size = query.shape
    _, _, k_len, value_size = value.shape
    one_query = type(q_len) is int and q_len == 1  # under a tracer, a size is not an int
    visibility: dict[str, Any]
    selection = selection_of(module, indices, block_indices, k_len)
    if block_indices is not None and attention_mask is None:
        attention_mask = mask_for_blocks(module, query, key, others)
    if indices is not None and code.mask_repeats_indices:
        attention_mask, visibility, cu_seqlens = None, {}, None
    elif attention_mask is not None:
        visibility, cu_seqlens = _read(attention_mask, batch, q_len, k_len)
    else:
        bare = one_query and window is None
        visibility, cu_seqlens = {} if bare else _band(module, is_causal, window), None
    packing = None
    if cu_seqlens is not None:
        packing = Packing(cu_seqlens, cu_seqlens, exact=True)
    elif not cu_seq_lens_q is cu_seq_lens_k is None:
        offsets = cu_seq_lens_q, cu_seq_lens_k
        packing = packing_of(module, query, key, attention_mask, offsets, code.has_offsets)
        if packing is not None and block_indices is not None and len(packing[0]) > batch + 1:
            raise ValueError(
                f"{type(module).__name__} cannot keep the sequences of cu_seq_lens_q apart, since "
                "its indexer selects blocks from the whole row; pad the batch instead of packing it"
            )

    if reason := _why_fall_back(code, unserved, query, head_size, value_size):
        keywords = {x: y for x, y in others.items() if x not in UNRELATED_KEYWORDS}
        keywords |= {"scaling": scaling, "dropout": dropout, "softcap": softcap, "s_aux": s_aux}
        keywords |= {"position_bias": position_bias, "sliding_window": sliding_window}
        keywords |= {"output_attentions": output_attentions or None}
        keywords |= {"sinks": sinks} if s_aux is None else {}
        selected = None if selection is None else selection.mask(query, key)
        hidden = Visibility(attention_mask, visibility, packing, selected)
        return fall_back(reason, code, module, (query, key, value), hidden, keywords)

    options = {"scale": scaling, **visibility}
    if "mask" in options and torch.is_grad_enabled():  # the caller may refill it before backward
        options["mask"] = snapshot(options["mask"])
    if softcap or dropout:
        options |= {"softcap": softcap, "dropout": dropout}
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if selection is not None:
        options |= selection._asdict()
    query_sinks = sinks if sinks is not None and sinks.ndim == 4 else None
    if sinks is not query_sinks:
        options["sinks"] = sinks
    if output_attentions or query_sinks is not None:
        options = _keep_apart(query, key, packing, options)
        return _attend_in_parts(query, key, value, options, query_sinks, bool(output_attentions))
    if one_query and packing is None:  # one row has the same memory in both layouts
        return tilewise.attention(query, key, value, **options).transpose(1, 2), None
    return _attend(query, key, value, packing, options), None


def _why_fall_back(
    code: LayerCode, unserved: list[str], query: Tensor, head_size: int, value_size: int
) -> str | None:
    """Raises for a keyword that the model's eager attention cannot serve either."""
    for name in unserved:
        if name not in code.eager_only:
            raise ValueError(f"tilewise cannot serve {name}; use attn_implementation='sdpa'")
    if unserved:
        return f"tilewise cannot serve {unserved[0]}"
    if not (0 < head_size <= MAX_HEAD_SIZE and 0 < value_size <= MAX_HEAD_SIZE):
        return f"tilewise serves head sizes from 1 to {MAX_HEAD_SIZE}"
    return why_unserved(query)


def _band(module: torch.nn.Module, causal: bool | None, window: int | None) -> dict[str, Any]:
    if causal is None:  # BridgeTower sets `is_causal` in an encoder, where eager ignores it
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
    if packing is not None and packing.exact and all(name in _VARLEN_OPTIONS for name in options):
        rows = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        out = tilewise.varlen_attention(*rows, *packing[:2], **options)
        return out.unflatten(0, q.shape[:2])
    return tilewise.attention(q, k, v, layout="bshd", **_keep_apart(query, key, packing, options))


def _keep_apart(
    query: Tensor, key: Tensor, packing: Packing | None, options: dict[str, Any]
) -> dict[str, Any]:
    """The options with a rule or a mask that keeps packed sequences from seeing each other."""
    if packing is None:
        return options
    if "bias" not in options:
        return options | packing.rule(query, key, options)
    together = packing.mask(query, key)  # the bias is dense already
    return options | {"mask": together & options["mask"] if "mask" in options else together}


def _attend_in_parts(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: dict[str, Any],
    query_sinks: Tensor | None,
    return_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """Attention that takes a second call, for the weights or for a sink for each query."""
    if options.get("dropout"):  # the weights must be those that the output was made with
        options = options | {"seed": torch.randint(2**63 - 1, (), device=query.device)}
    weights = tilewise.attention_weights(query, key, **options) if return_weights else None
    if query_sinks is None:
        return _attend(query, key, value, None, options), weights
    # The sinks are a second set of keys, whose lse is the sink and whose values are 0.
    out, lse = _attend(query, key, value, None, options | {"return_lse": True})
    sink_lse = query_sinks.squeeze(3).transpose(1, 2).to(lse.dtype).expand_as(lse)
    out, total = tilewise.merge([out, torch.zeros_like(out)], [lse, sink_lse])
    if weights is not None:
        weights = weights * (lse - total).exp().transpose(1, 2)[..., None].to(weights.dtype)
    return out, weights
