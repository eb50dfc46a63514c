"""Rotary position embedding, in plain torch operations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.nn.functional import embedding, pad

from tilewise.flash_attn.inplace import overwrite
from tilewise.flash_attn.tracing import is_recording


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate the first R columns of each token by the angles of its position.

    Args:
        x: `(B, S, H, D)`, or `(total, H, D)` with `cu_seqlens`.
        cos, sin: `(positions, R / 2)`.
        interleaved: pair the columns 2i and 2i + 1, and not i and i + R / 2.
        inplace: write the result to `x`.
        seqlen_offsets: the position of a sequence's first token; an int or `(B,)`.
        cu_seqlens: the B + 1 row offsets of packed sequences. Rows past the last stay as they are.
        max_seqlen: is ignored.

    >>> x, cos, sin = torch.tensor([[[[1.0, 2.0]]]]), torch.zeros(1, 1), torch.ones(1, 1)
    >>> apply_rotary_emb(x, cos, sin).flatten()
    tensor([-2.,  1.])
    """
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"x must be (B, S, H, D), or (total, H, D) with cu_seqlens, got {tuple(x.shape)}"
        )
    if cos.ndim != 2 or cos.shape != sin.shape:
        raise ValueError(
            f"cos and sin must have one shape, (positions, R / 2), "
            f"got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    if cu_seqlens is not None:
        bounds = torch.as_tensor(cu_seqlens, device=x.device).contiguous()
        rows = torch.arange(x.shape[0], device=x.device)
        sequence, used = torch.searchsorted(bounds[:-1], rows, right=True) - 1, rows < bounds[-1]
        shifts = _offsets(seqlen_offsets, bounds.shape[0] - 1, x) - bounds[:-1]
        cos, sin = _look_up(cos, sin, (rows + shifts[sequence]) * used)
        turned = apply_rotary_emb_torch(x, cos, sin, interleaved).where(used[:, None, None], x)
    elif isinstance(seqlen_offsets, (int, SymInt)):
        start, stop = seqlen_offsets, seqlen_offsets + x.shape[1]
        if start < 0 or stop > cos.shape[0]:
            raise _outside(cos, start, stop - 1)
        turned = apply_rotary_emb_torch(x, cos[start:stop], sin[start:stop], interleaved)
    else:
        rows = torch.arange(x.shape[1], device=x.device)
        cos, sin = _look_up(cos, sin, _offsets(seqlen_offsets, x.shape[0], x)[:, None] + rows)
        turned = apply_rotary_emb_torch(x, cos, sin, interleaved)
    return overwrite(x, turned) if inplace else turned


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """`apply_rotary_emb` with the angles of each token given: `(S, R / 2)` or `(B, S, R / 2)`.

    >>> apply_rotary_emb_torch(torch.ones(1, 1, 1, 3), torch.zeros(1, 1), torch.ones(1, 1))
    tensor([[[[-1.,  1.,  1.]]]])
    """
    half = cos.shape[-1]
    if cos.shape != sin.shape or 2 * half > x.shape[-1]:
        raise ValueError(
            f"cos and sin must have one shape, with {x.shape[-1] // 2} columns at most, "
            f"got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    if cos.requires_grad or sin.requires_grad:
        x = x.clone()  # their gradients read it, and a caller may overwrite it first
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = cos.to(wide).unsqueeze(-2), sin.to(wide).unsqueeze(-2)
    pairs, axis = ((half, 2), -1) if interleaved else ((2, half), -2)
    first, second = torch.unflatten(x[..., : 2 * half], -1, pairs).unbind(axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis)
    turned = turned.flatten(-2).to(x.dtype)
    return turned if 2 * half == x.shape[-1] else torch.cat([turned, x[..., 2 * half :]], -1)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate q and k in place. `qkv` is `(B, S, 3, H, D)`, or `(B, S, Hq + 2 Hkv, D)`.

    The second form needs `num_heads_q`. `cos_k` and `sin_k` give the keys tables of their own.

    >>> qkv = torch.ones(1, 1, 3, 1, 2)
    >>> apply_rotary_emb_qkv_(qkv, torch.zeros(1, 1), torch.ones(1, 1)).flatten()
    tensor([-1.,  1., -1.,  1.,  1.,  1.])
    """
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        num_heads_q = qkv.shape[3]
    elif qkv.ndim != 4 or num_heads_q is None:
        raise ValueError(
            f"qkv must be (B, S, 3, H, D), or have 4 axes and num_heads_q, got {tuple(qkv.shape)}"
        )
    heads = qkv.flatten(2, -2)
    kv_heads = (heads.shape[2] - num_heads_q) // 2
    if num_heads_q + 2 * kv_heads != heads.shape[2] or kv_heads < 0:
        raise ValueError(f"num_heads_q={num_heads_q} leaves no equal k and v in {tuple(qkv.shape)}")
    q, k, v = heads.split_with_sizes([num_heads_q, kv_heads, kv_heads], 2)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary_emb(q, cos, sin, interleaved, False, seqlen_offsets)
    k = apply_rotary_emb(k, cos_k, sin_k, interleaved, False, seqlen_offsets)
    return overwrite(qkv, torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotate the keys of `kv`, `(B, S, 2, H, D)`, in place.

    >>> kv = torch.ones(1, 1, 2, 1, 2)
    >>> apply_rotary_emb_kv_(kv, torch.zeros(1, 1), torch.ones(1, 1)).flatten()
    tensor([-1.,  1.,  1.,  1.])
    """
    if kv.ndim != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv must be (B, S, 2, H, D), got {tuple(kv.shape)}")
    k = apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, False, seqlen_offsets)
    return overwrite(kv, torch.stack([k, kv[:, :, 1]], 2))


class RotaryEmbedding(torch.nn.Module):
    """Rotates q and k in place by the angles `position * inv_freq`.

    With `scale_base`, queries and keys also get the opposite scales of xPos. To change the angles,
    assign `inv_freq`, or override `_compute_inv_freq` or `_update_cos_sin_cache`.

    >>> RotaryEmbedding(dim=4)(torch.ones(1, 5, 3, 2, 8)).shape
    torch.Size([1, 5, 3, 2, 8])
    """

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        # These two are not buffers, which a cast would round and `to_empty` would fill with noise.
        device = torch.empty(0, device=device).device
        with torch.device("cpu") if device.type == "meta" else device as device:
            self.inv_freq = self._compute_inv_freq(device)
            self.scale = None if scale_base is None else (self._shares(device) + 0.4) / 1.4
        self._longest: int | Tensor = 0  # xPos centres its scales on the longest sequence so far
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """As in any module, but a subclass may also use the name of an existing attribute."""
        if name in ("inv_freq", "scale"):
            vars(self).pop(name, None)
        super().register_buffer(name, tensor, persistent)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Takes and returns `qkv` as in `apply_rotary_emb_qkv_`, or else q and `kv`."""
        if self.inv_freq.device != qkv.device and not qkv.is_meta:  # once, as buffers would move
            self.inv_freq = self.inv_freq.to(qkv.device)
            self.scale = None if self.scale is None else self.scale.to(qkv.device)
        update = getattr(self._update_cos_sin_cache, "__func__", None)
        if self._cos_cached is None and update is RotaryEmbedding._update_cos_sin_cache:
            tables, offsets = self._for_these_tokens(qkv, kv, seqlen_offset, max_seqlen)
        else:  # somebody has read, written or redefined the tables
            tables, offsets = self._from_cache(qkv, seqlen_offset, max_seqlen), seqlen_offset
        cos, sin, cos_k, sin_k = tables
        interleaved = self.interleaved
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, cos, sin, cos_k, sin_k, interleaved, offsets, num_heads_q
            )
        q = apply_rotary_emb(qkv, cos, sin, interleaved, True, offsets)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, interleaved, offsets)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        """`(dim / 2,)`: the angle that each pair of columns gains from token to token."""
        return torch.reciprocal(self.base ** self._shares(device))

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        """Keep tables for `seqlen` positions or more, under flash_attn's names."""
        old, device = self._cos_cached, torch.empty(0, device=device).device
        dtype = dtype or torch.float32
        if (
            old is None
            or seqlen > self._seq_len_cached
            or (old.device, old.dtype) != (device, dtype)
        ):
            seqlen = max(seqlen, self._seq_len_cached)
            with torch.inference_mode(False):  # they may serve training later
                tables = self._tabulate(torch.arange(seqlen, device=device), seqlen)
                cos, sin, cos_k, sin_k = (x.to(dtype) for x in tables)
            self._seq_len_cached, self._cos_cached, self._sin_cached = seqlen, cos, sin
            if self.scale is not None:
                self._cos_k_cached, self._sin_k_cached = cos_k, sin_k

    def _for_these_tokens(
        self, q: Tensor, kv: Tensor | None, offsets: int | Tensor, max_seqlen: int | None
    ) -> tuple[Sequence[Tensor], int | Tensor]:
        """Tables of only the positions in use, and where each sequence starts in them.

        They cost little beside the rotation, and do not make a tracer fix the length.
        """
        rows = q.shape[1]
        if kv is not None:  # `torch.jit.trace` shows sizes as tensors
            larger: Any = torch.maximum if isinstance(rows, Tensor) else torch.sym_max
            rows = larger(rows, kv.shape[1])
        positions = torch.arange(rows, device=q.device)
        starts: int | Tensor = 0
        if isinstance(offsets, (int, SymInt)):
            positions = positions + offsets
        else:
            positions = (_offsets(offsets, q.shape[0], q)[:, None] + positions).flatten()
            starts = torch.arange(q.shape[0], device=q.device) * rows
        longest: int | Tensor = 0
        if self.scale is not None:
            ends = pad(positions + 1, (0, 1)) if max_seqlen is None else _offsets(max_seqlen, 1, q)
            longest = ends.max().maximum(torch.as_tensor(self._longest, device=q.device))
            if not (q.is_meta or is_recording()):
                self._longest = longest
        return self._tabulate(positions, longest), starts

    def _from_cache(
        self, q: Tensor, offsets: int | Tensor, max_seqlen: int | None
    ) -> Sequence[Tensor]:
        if max_seqlen is None:
            last = offsets if isinstance(offsets, int) else int(torch.as_tensor(offsets).max())
            max_seqlen = q.shape[1] + last
        self._update_cos_sin_cache(max_seqlen, device=q.device, dtype=q.dtype)
        tables = self._cos_cached, self._sin_cached
        return (
            tables * 2 if self.scale is None else (*tables, self._cos_k_cached, self._sin_k_cached)
        )

    def _tabulate(self, positions: Tensor, longest: int | Tensor) -> Sequence[Tensor]:
        """cos and sin for the queries, then for the keys."""
        positions, inv_freq = positions.float()[:, None], self.inv_freq
        if inv_freq.dtype in (torch.bfloat16, torch.float16):  # a subclass's buffer, after a cast
            inv_freq = self._compute_inv_freq(positions.device)
        angles = positions * inv_freq.to(positions.device)
        cos, sin = angles.cos(), angles.sin()
        if self.scale is None or self.scale_base is None:
            return cos, sin, cos, sin
        scale = self.scale.to(positions.device) ** ((positions - longest // 2) / self.scale_base)
        return cos * scale, sin * scale, cos / scale, sin / scale

    def _shares(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim


def _offsets(seqlen_offsets: int | Tensor, batch: int, x: Tensor) -> Tensor:
    if isinstance(seqlen_offsets, (int, SymInt)):  # filled on the device, where a copy would wait
        return torch.full((batch,), seqlen_offsets, dtype=torch.int64, device=x.device)
    offsets = torch.as_tensor(seqlen_offsets, device=x.device)
    if offsets.is_floating_point() or offsets.shape not in ((), (batch,), (1,)):
        raise ValueError(f"seqlen_offsets must be an int or {batch} ints, got {seqlen_offsets}")
    return offsets.expand(batch)


def _look_up(cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    try:  # unlike indexing, `embedding` refuses a negative position
        return embedding(positions, cos), embedding(positions, sin)
    except IndexError:
        raise _outside(cos, int(positions.min()), int(positions.max())) from None


def _outside(cos: Tensor, first: int, last: int) -> ValueError:
    return ValueError(
        f"cos and sin have {len(cos)} rows, but the positions run from {first} to {last}"
    )
