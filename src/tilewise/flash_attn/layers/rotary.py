"""Rotary position embedding, in plain torch operations."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding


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
    """Turn the first R columns of each token by the angles of its position.

    Args:
        x: `(B, S, H, D)`, or `(total, H, D)` with `cu_seqlens`.
        cos, sin: `(positions, R / 2)`.
        interleaved: pair the columns 2i and 2i + 1, and not i and i + R / 2.
        inplace: write the result to `x`.
        seqlen_offsets: the position of a sequence's first token; an int or `(B,)`.
        cu_seqlens: the B + 1 row offsets of packed sequences. Rows past the last stay as they are.
        max_seqlen: not needed.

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
        rows = torch.arange(len(x), device=x.device)
        sequence, used = torch.searchsorted(bounds[1:-1], rows, right=True), rows < bounds[-1]
        shifts = _offsets(seqlen_offsets, len(bounds) - 1, x) - bounds[:-1]
        cos, sin = _look_up(cos, sin, (rows + shifts[sequence]) * used)
        turned = apply_rotary_emb_torch(x, cos, sin, interleaved).where(used[:, None, None], x)
    elif isinstance(seqlen_offsets, int):
        start, stop = seqlen_offsets, seqlen_offsets + x.shape[1]
        if start < 0 or stop > len(cos):
            raise _outside(cos, start, stop - 1)
        turned = apply_rotary_emb_torch(x, cos[start:stop], sin[start:stop], interleaved)
    else:
        rows = torch.arange(x.shape[1], device=x.device)
        cos, sin = _look_up(cos, sin, _offsets(seqlen_offsets, len(x), x)[:, None] + rows)
        turned = apply_rotary_emb_torch(x, cos, sin, interleaved)
    return _overwrite(x, turned) if inplace else turned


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
    """Turn q and k in place. `qkv` is `(B, S, 3, H, D)`, or `(B, S, Hq + 2 Hkv, D)`.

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
    kv_heads, odd = divmod(heads.shape[2] - num_heads_q, 2)
    if odd or kv_heads < 0:
        raise ValueError(f"num_heads_q={num_heads_q} leaves no equal k and v in {tuple(qkv.shape)}")
    q, k, v = heads.split_with_sizes([num_heads_q, kv_heads, kv_heads], 2)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary_emb(q, cos, sin, interleaved, False, seqlen_offsets)
    k = apply_rotary_emb(k, cos_k, sin_k, interleaved, False, seqlen_offsets)
    return _overwrite(qkv, torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Turn the keys of `kv`, `(B, S, 2, H, D)`, in place.

    >>> kv = torch.ones(1, 1, 2, 1, 2)
    >>> apply_rotary_emb_kv_(kv, torch.zeros(1, 1), torch.ones(1, 1)).flatten()
    tensor([-1.,  1.,  1.,  1.])
    """
    if kv.ndim != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv must be (B, S, 2, H, D), got {tuple(kv.shape)}")
    k = apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, False, seqlen_offsets)
    return _overwrite(kv, torch.stack([k, kv[:, :, 1]], 2))


class RotaryEmbedding(torch.nn.Module):
    """Turns q and k in place by the angles `position / base ** (2i / dim)`.

    With `scale_base`, queries and keys also get the opposite scales of xPos.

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
        # Not a buffer, since a model's cast to half precision would round the angles.
        self._tables = torch.empty(4, 0, dim // 2, device=device)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Takes and returns `qkv` as in `apply_rotary_emb_qkv_`, or else q and `kv`."""
        if max_seqlen is None:
            max_seqlen = qkv.shape[1] + int(torch.as_tensor(seqlen_offset).max())
        if max_seqlen > self._tables.shape[1] or self._tables.device != qkv.device:
            with torch.inference_mode(False):  # they may serve training later
                self._tables = self._tabulate(max_seqlen, qkv.device)
        cos, sin, cos_k, sin_k = self._tables
        interleaved = self.interleaved
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, cos, sin, cos_k, sin_k, interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, cos, sin, interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, interleaved, seqlen_offset)

    def _tabulate(self, length: int, device: torch.device) -> Tensor:
        """cos and sin for the queries, then for the keys."""
        if length <= (held := self._tables.shape[1]):  # only the device has changed
            length = held
        elif self.scale_base is None:  # xPos centres its scales on the table, so its length matters
            length = max(length, 2 * held)
        positions = torch.arange(length, dtype=torch.float32, device=device)[:, None]
        shares = torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim
        angles = positions * (1.0 / self.base**shares)
        table = torch.stack([angles.cos(), angles.sin()])
        if self.scale_base is None:
            return torch.cat([table, table])
        scale = ((shares + 0.4) / 1.4) ** ((positions - length // 2) / self.scale_base)
        return torch.cat([table * scale, table / scale])


def _offsets(seqlen_offsets: int | Tensor, batch: int, x: Tensor) -> Tensor:
    if isinstance(seqlen_offsets, int):  # filled on the device, where a copy would wait for it
        return torch.full((batch,), seqlen_offsets, device=x.device)
    offsets = torch.as_tensor(seqlen_offsets, device=x.device)
    if offsets.is_floating_point() or offsets.shape not in ((), (1,), (batch,)):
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


def _overwrite(x: Tensor, values: Tensor) -> Tensor:
    try:
        return x.copy_(values)
    except RuntimeError:
        # Autograd records no write to a leaf or to a part from `unbind`, yet flash_attn's callers
        # pass both. The gradient then flows through the result alone, as it does there.
        x.data.copy_(values.detach())
        return values
