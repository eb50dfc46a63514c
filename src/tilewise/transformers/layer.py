"""The function that a model's attention layers call."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

import tilewise
from tilewise.transformers.mask import LazyMask
from tilewise.transformers.structure import Structure

# Models pass their own keywords down to every layer. These have no bearing on attention's result.
UNRELATED_KEYWORDS = {
    *("input_ids", "cache", "cache_position", "past_key_values", "use_cache"),
    *("position_ids", "position_embeddings", "seq_idx", "token_type_ids", "mm_token_type_ids"),
    *("encoder_hidden_states", "encoder_attention_mask", "interpolate_pos_encoding"),
    *("inputs_embeds", "image_sizes", "grid_thw", "second_per_grid_ts"),
    *("labels", "shift_labels", "logits_to_keep", "num_items_in_batch"),
    *("output_hidden_states", "output_router_logits", "return_dict"),
    *("deterministic", "max_length_q", "max_length_k"),  # tilewise always is, and needs neither
}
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
    **others: Any,
) -> tuple[Tensor, None]:
    """Attention with the signature of transformers' `AttentionInterface`.

    Args:
        module: the layer, for its `training`, `is_causal`, `is_decoder` and `config`.
        query: `(B, Hq, Sq, D)`.
        key: `(B, Hkv, Sk, D)`.
        value: `(B, Hkv, Sk, Dv)`.
        attention_mask: boolean or additive, `(B, 1 or Hq, Sq, Sk)`. As in eager attention, a mask
            has the last word: `is_causal` and `sliding_window` count only without one.
        position_bias: added to the scores.
        s_aux, sinks: two names for the sinks: `(Hq,)`, or `(B, Hq, Sq, 1)` for one a query.
        cu_seq_lens_q, cu_seq_lens_k: the offsets of packed sequences in the `B * S` rows.
        indices: `(B, Sq, n)` or `(B, Hq, Sq, n)`, the keys that each query may see; -1 is none.
        block_indices, output_attentions: refused.
        others: must be None, or be listed in `UNRELATED_KEYWORDS`.

    Returns:
        `out`, contiguous `(B, Sq, Hq, Dv)`, and None in place of the attention weights.

    >>> q = k = torch.zeros(1, 1, 3, 8)
    >>> v = torch.tensor([1.0, 2.0, 3.0]).view(1, 1, 3, 1)
    >>> attention_forward(torch.nn.Module(), q, k, v, None, is_causal=True)[0].flatten()
    tensor([1.0000, 1.5000, 2.0000])
    """
    _check_servable(module, block_indices, output_attentions, others)
    if attention_mask is None:
        if is_causal is None:  # eager never reads the flag, and BridgeTower sets it in an encoder
            is_causal = getattr(module, "is_causal", False) and getattr(module, "is_decoder", True)
        visibility, cu_seqlens = _band(bool(is_causal), sliding_window), None
    else:
        visibility, cu_seqlens = _read(attention_mask, query.shape[2], key.shape[2])
    options = {"scale": scaling, "softcap": softcap, **visibility}
    if dropout and module.training:
        options["dropout"] = dropout
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if indices is not None:
        _restrict(options, _selected(indices, key.shape[2]))
    offsets = cu_seqlens, cu_seqlens
    if cu_seq_lens_q is not None:
        offsets = cu_seq_lens_q, cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k
        _check_covered(offsets, query.shape, key.shape[2])
    elif cu_seq_lens_k is not None:
        raise ValueError("cu_seq_lens_k needs cu_seq_lens_q")

    # The result has the layout of the inputs, so these views save a copy of it.
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options["sinks"] = sinks = sinks if s_aux is None else s_aux
    if sinks is None or sinks.ndim < 4:
        return _attend(q, k, v, offsets, options), None
    # A sink for each query is a second set of keys, whose lse is the sink and whose values are 0.
    out, lse = _attend(q, k, v, offsets, options | {"sinks": None, "return_lse": True})
    sink_lse = sinks.squeeze(3).transpose(1, 2).to(lse.dtype).expand_as(lse)
    return tilewise.merge([out, torch.zeros_like(out)], [lse, sink_lse])[0], None


def _check_servable(
    module: torch.nn.Module, block_indices: Any, output_attentions: Any, others: dict[str, Any]
) -> None:
    if output_attentions is None:
        output_attentions = getattr(getattr(module, "config", None), "output_attentions", False)
    if output_attentions or block_indices is not None:
        name = "output_attentions" if output_attentions else "block_indices"
        raise ValueError(f"tilewise cannot serve {name}; use attn_implementation='eager'")
    for name, value in others.items():
        if name not in UNRELATED_KEYWORDS and value is not None:
            raise TypeError(
                f"tilewise does not know the attention keyword {name!r}. If it has no bearing on "
                f"attention, call tilewise.transformers.UNRELATED_KEYWORDS.add({name!r})"
            )


def _check_covered(offsets: tuple[Any, Any], q_shape: torch.Size, k_len: int) -> None:
    """Offsets that skip a batch's padding, or a cache's keys, would cut in the wrong places."""
    batch, _, q_len, _ = q_shape
    if batch > 1 and not is_compiling() and (last := int(offsets[0][-1])) != batch * q_len:
        raise ValueError(
            f"cu_seq_lens_q must count all {batch} x {q_len} rows, padding included, "
            f"but ends at {last}"
        )
    if k_len != q_len and not is_compiling() and (last := int(offsets[1][-1])) != batch * k_len:
        raise ValueError(
            f"cu_seq_lens_k must count all {batch} x {k_len} rows, cached keys included, "
            f"but the offsets given end at {last}"
        )


def _band(causal: bool, sliding_window: int | None) -> dict[str, Any]:
    if sliding_window is None:
        return {"causal": causal}
    return {"causal": causal, "window": (sliding_window - 1, sliding_window - 1)}


def _read(mask: Tensor, q_len: int, k_len: int) -> Structure:
    if isinstance(mask, LazyMask):
        if not is_compiling():
            contents = mask.contents
            request = contents.request
            if contents.untouched and request.q_length == q_len and request.kv_length == k_len:
                return contents.structure
        mask = mask.view(mask.shape)  # any operator gives a plain tensor
    if mask.is_floating_point():
        return Structure({"bias": mask})
    if mask.dtype is not torch.bool:
        raise TypeError(f"a layer's attention_mask must hold booleans or floats, got {mask.dtype}")
    return Structure({"mask": mask})


def _attend(
    q: Tensor, k: Tensor, v: Tensor, offsets: tuple[Any, Any], options: dict[str, Any]
) -> Any:
    """Attention on `(B, S, H, D)`, within the packed sequences if there are `offsets`."""
    if offsets[0] is not None:
        if all(name in _VARLEN_OPTIONS for name in options):
            rows = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
            return tilewise.varlen_attention(*rows, *offsets, **options).unflatten(0, q.shape[:2])
        # A bias or a mask is indexed by the rows of the batch, so the sequences become a mask too.
        q_ids, k_ids = _sequence_ids(q, offsets[0]), _sequence_ids(k, offsets[1])
        _restrict(options, q_ids[:, None, :, None] == k_ids[:, None, None, :])
    return tilewise.attention(q, k, v, layout="bshd", **options)


def _restrict(options: dict[str, Any], visible: Tensor) -> None:
    options["mask"] = visible & options["mask"] if "mask" in options else visible


def _selected(indices: Tensor, k_len: int) -> Tensor:
    # An extra slot at each end takes the indices that name no key.
    slots = indices.new_zeros((*indices.shape[:-1], k_len + 2), dtype=torch.bool)
    chosen = slots.scatter_(-1, indices.long().clamp(-1, k_len) + 1, True)[..., 1:-1]
    return chosen[:, None] if indices.ndim == 3 else chosen


def _sequence_ids(x: Tensor, cu_seqlens: Any) -> Tensor:
    rows = torch.arange(x.shape[0] * x.shape[1], device=x.device).view(x.shape[:2])
    return torch.bucketize(rows, torch.as_tensor(cu_seqlens, device=x.device), right=True)
