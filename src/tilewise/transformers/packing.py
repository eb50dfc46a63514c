"""The offsets of a packed batch, and the layers that they describe.

A collator's `cu_seq_lens_q` and `cu_seq_lens_k` count the text tokens, but they reach every layer
of the model: a vision tower's, cross-attention and layers with compressed keys as well.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_jit_tracing, is_tracing

# Configurations of image and audio models have one of these, and some have a vocabulary too.
_NOT_TEXT = ("patch_size", "num_mel_bins", "conv_dim", "feature_projection_input_dim")
# These mark a model with two sequences, where the offsets could count either.
_TWO_SEQUENCES = (
    *("is_encoder_decoder", "add_cross_attention"),
    *("cross_attention_hidden_size", "cross_attention_frequency"),
)


class Packing(NamedTuple):
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    exact: bool  # whether they are known to count just this layer's queries and keys

    def mask(self, query: Tensor, key: Tensor) -> Tensor:
        """Booleans `(B, 1, Sq, Sk)` that keep the sequences apart."""
        q_ids, k_ids = self._sequence_ids(query, key)
        return q_ids[:, None, :, None] == k_ids[:, None, None, :]

    def rule(self, query: Tensor, key: Tensor, options: dict[str, Any]) -> dict[str, Any]:
        """The options that add the same condition to `options`, without a dense mask."""
        q_ids, k_ids = self._sequence_ids(query, key)
        q_offset = options.get("q_offset", key.shape[2] - query.shape[2])
        k_offset, other = options.get("k_offset", 0), options.get("mask_mod")

        def same_sequence(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
            same = q_ids[b, q_idx - q_offset] == k_ids[b, kv_idx - k_offset]
            return same if other is None else same & other(b, h, q_idx, kv_idx)

        return {"mask_mod": same_sequence, "q_offset": q_offset}

    def _sequence_ids(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """The sequence of each query `(B, Sq)` and key `(B, Sk)`; all 0 if the counts differ."""
        batch, q_len, k_len = query.shape[0], query.shape[2], key.shape[2]
        q_ids = _ids(self.cu_seqlens_q.to(query.device), batch, q_len)
        k_ids = _ids(self.cu_seqlens_k.to(query.device), batch, k_len)
        if self.exact:
            return q_ids, k_ids
        own, last = self.counts(batch, q_len, k_len)
        rows = torch.arange(q_len, device=k_ids.device) + (k_len - q_len)
        return q_ids * own + k_ids[:, rows.clamp(min=0)] * last, k_ids * (own | last)

    def counts(self, batch: int, q_len: int, k_len: int) -> tuple[Tensor, Tensor]:
        """Whether the offsets count this layer's rows, and whether its queries are their last.

        The second happens in Gemma 4, whose layers with shared keys run on the last tokens only.
        """
        q_end, k_end = self.cu_seqlens_q[-1], self.cu_seqlens_k[-1]
        all_keys = k_end == batch * k_len
        return all_keys & (q_end == batch * q_len), all_keys & (q_end == k_end) & (
            q_end > batch * q_len
        )


def packing_of(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    offsets: tuple[Any, Any],
    own: bool,
) -> Packing | None:
    """The offsets if they describe this layer. `own` says that the layer itself passed them."""
    config = getattr(module, "config", None)
    own = own or config is None
    if not (own or _is_text_self_attention(module, config)):
        return None
    if offsets[0] is None:
        raise ValueError("cu_seq_lens_k needs cu_seq_lens_q")
    cu_q = torch.as_tensor(offsets[0], device=query.device)
    cu_k = cu_q if offsets[1] is None else torch.as_tensor(offsets[1], device=query.device)
    batch, q_len, k_len = query.shape[0], query.shape[2], key.shape[2]
    packing = Packing(cu_q, cu_k, exact=False)
    if is_jit_tracing():  # which would keep the outcome of any comparison below
        return packing
    if batch == 1 and q_len == k_len:  # a collator's batch, which needs no wait for a GPU
        return packing._replace(exact=True) if own else _exact_or_whole(packing, q_len)
    if is_tracing(cu_q) or query.is_meta:
        return packing
    exact, last = packing.counts(batch, q_len, k_len)
    if exact or (last and mask is not None):
        return packing._replace(exact=bool(exact))
    queries_counted = cu_q[-1] == batch * q_len
    if own and not queries_counted:
        raise ValueError(
            f"cu_seq_lens_q must count all {batch} x {q_len} rows, padding included, "
            f"but ends at {int(cu_q[-1])}"
        )
    if own or (queries_counted and mask is not None and _joins_sequences(mask, cu_q, q_len)):
        raise ValueError(
            f"cu_seq_lens_k must count all {batch} x {k_len} rows, cached keys included, "
            f"but the offsets given end at {int(cu_k[-1])}. To pack sequences without a cache, "
            "pass position_ids and use_cache=False"
        )
    return None


def _exact_or_whole(packing: Packing, length: int) -> Packing:
    """The offsets if they count all `length` rows, and else those of one sequence that does."""
    cu_q, cu_k, _ = packing
    counted = (cu_q[-1] == length) & (cu_k[-1] == length)
    whole = torch.full_like(cu_q, length)
    whole[:1] = 0
    return Packing(cu_q.where(counted, whole), cu_k.where(counted, whole), exact=True)


def is_tower(module: torch.nn.Module) -> bool:
    """Whether the layer belongs to a model's image or audio encoder."""
    config = getattr(module, "config", None)
    if config is None:
        return False
    return not hasattr(config, "vocab_size") or any(hasattr(config, x) for x in _NOT_TEXT)


def _is_text_self_attention(module: torch.nn.Module, config: Any) -> bool:
    if is_tower(module):
        return False
    crossing = "Cross" in type(module).__name__ or getattr(module, "is_cross_attention", False)
    if crossing or any(getattr(config, x, None) for x in _TWO_SEQUENCES):
        return False
    return getattr(module, "is_causal", False) or not getattr(config, "is_decoder", False)


def _joins_sequences(mask: Tensor, cu_seqlens: Tensor, q_len: int) -> bool:
    """Whether the mask shows one token to the queries on both sides of an offset."""
    starts = cu_seqlens[cu_seqlens % q_len != 0].long()
    if not len(starts):
        return False
    entries, rows = starts // q_len % mask.shape[0], starts % q_len
    # Compressed keys come after the tokens, and eager attention shares them between sequences.
    both = torch.stack([mask[entries, :, row % mask.shape[2], :q_len] for row in (rows - 1, rows)])
    visible = both > torch.finfo(both.dtype).min if both.is_floating_point() else both
    return bool(visible.all(0).any())


def _ids(cu_seqlens: Tensor, batch: int, length: int) -> Tensor:
    rows = torch.arange(batch * length, device=cu_seqlens.device).view(batch, length)
    return torch.bucketize(rows, cu_seqlens, right=True)
