"""The causal, local and block-diagonal masks of xformers. None of them stores a matrix."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import ClassVar, Self

import torch
from torch import Tensor

Device = torch.device | str | None
Window = tuple[int | None, int | None]


class AttentionBias:
    """The base of the masks that `memory_efficient_attention` takes as `attn_bias`."""

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        """The mask as a tensor of `shape`, `(..., Sq, Sk)`, to be added to the scores.

        >>> LowerTriangularMask().materialize((2, 2))
        tensor([[0., -inf],
                [0., 0.]])
        """
        raise NotImplementedError

    def to(self, device: Device) -> Self:
        """This mask for tensors on `device`."""
        return self


class BandMask(AttentionBias):
    """A mask that shows each query a run of keys, given as options of `tilewise.attention`."""

    causal: ClassVar[bool] = False
    q_offset: ClassVar[int | None] = None  # 0 aligns at the top left, None at the bottom right

    @property
    def window(self) -> Window:
        return None, 0 if self.causal else None

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        bias = torch.full(tuple(shape[-2:]), -math.inf, dtype=dtype, device=device)
        left, right = self.window
        for block in self._blocks(bias):
            queries, keys = block.shape
            shift = keys - queries if self.q_offset is None else self.q_offset
            visible = torch.ones_like(block, dtype=torch.bool)
            visible = visible if left is None else visible.triu(shift - left)
            block[visible if right is None else visible.tril(shift + right)] = 0
        return bias.expand(shape)

    def _blocks(self, bias: Tensor) -> Iterator[Tensor]:
        """A view of `bias` for each sequence."""
        yield bias


class _Local:
    """Narrows a causal mask to each query's last `_window_size` keys."""

    _window_size: int

    def __post_init__(self) -> None:
        if self._window_size < 1:
            raise ValueError(f"window_size must be at least 1, got {self._window_size}")

    @property
    def window(self) -> Window:
        return self._window_size - 1, 0


class LowerTriangularMask(BandMask):
    """A causal mask that is aligned at the top left: query i sees the keys 0 to i."""

    causal, q_offset = True, 0

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    """`LowerTriangularMask`, with a `(B, H, Sq, Sk)` tensor that is added to the scores."""

    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        return super().materialize(shape, dtype, device) + self._bias

    def to(self, device: Device) -> Self:
        return type(self)(self._bias.to(device))


class LowerTriangularFromBottomRightMask(BandMask):
    """A causal mask that is aligned at the bottom right, so the last query sees every key."""

    causal = True

    def make_local_attention(
        self, window_size: int
    ) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(_Local, LowerTriangularFromBottomRightMask):
    """`LowerTriangularFromBottomRightMask` with a sliding window."""

    _window_size: int


@dataclass
class LocalAttentionFromBottomRightMask(BandMask):
    """A query sees this many keys on either side of its own, aligned at the bottom right."""

    window_left: int
    window_right: int

    @property
    def window(self) -> Window:
        return self.window_left, self.window_right


@dataclass
class _SeqLenInfo:
    """The offsets of sequences that are packed end to end, as a tensor and as a list."""

    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    @classmethod
    def from_seqlens(cls, seqlens: Sequence[int], *, device: Device = None) -> Self:
        lengths = [int(length) for length in seqlens]
        offsets = [0, *accumulate(lengths)]
        tensor = torch.tensor(offsets, dtype=torch.int32, device=device)
        return cls(tensor, max(lengths, default=0), min(lengths, default=0), offsets)

    def to(self, device: Device) -> Self:
        return replace(self, seqstart=self.seqstart.to(device))

    def intervals(self) -> Iterator[tuple[int, int]]:
        return pairwise(self.seqstart_py)

    def check(self, name: str, x: Tensor) -> None:
        if x.shape[0] != 1 or x.shape[1] != self.seqstart_py[-1]:
            raise ValueError(
                f"with this block-diagonal mask, {name} must have a batch size of 1 and "
                f"{self.seqstart_py[-1]} rows, got {x.shape[0]} and {x.shape[1]}"
            )

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Cuts `(1, total, ...)` into batches of these sizes, by default of one sequence each."""
        self.check("the tensor to split", x)
        sizes = [1] * (len(self.seqstart_py) - 1) if batch_sizes is None else batch_sizes
        offsets = [self.seqstart_py[first] for first in [0, *accumulate(sizes)]]
        parts = x[0].split([stop - start for start, stop in pairwise(offsets)])  # type: ignore[no-untyped-call]
        return [
            part.reshape(size, len(part) // size, *x.shape[2:])
            for size, part in zip(sizes, parts, strict=True)
        ]


@dataclass
class _PaddedSeqLenInfo(_SeqLenInfo):
    """Sequences that each have `padding` slots, and have filled the first `seqlen` of them."""

    seqlen: Tensor
    seqlen_py: list[int]
    padding: int

    @classmethod
    def from_seqlens_padded(
        cls, seqlens: Sequence[int], padding: int, *, device: Device = None
    ) -> Self:
        filled = [int(length) for length in seqlens]
        slots = _SeqLenInfo.from_seqlens([padding] * len(filled), device=device)
        tensor = torch.tensor(filled, dtype=torch.int32, device=device)
        extremes = max(filled, default=0), min(filled, default=0)
        return cls(slots.seqstart, *extremes, slots.seqstart_py, tensor, filled, padding)

    def to(self, device: Device) -> Self:
        return replace(super().to(device), seqlen=self.seqlen.to(device))

    def intervals(self) -> Iterator[tuple[int, int]]:
        filled = zip(self.seqstart_py, self.seqlen.tolist(), strict=False)
        return ((start, start + length) for start, length in filled)


@dataclass
class _Packed(BandMask):
    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo

    def to(self, device: Device) -> Self:
        queries, keys = self.q_seqinfo.to(device), self.k_seqinfo.to(device)
        return replace(self, q_seqinfo=queries, k_seqinfo=keys)

    def _blocks(self, bias: Tensor) -> Iterator[Tensor]:
        rows = self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1]
        if bias.shape != rows:
            raise ValueError(f"shape must end in {rows}, got {tuple(bias.shape)}")
        blocks = zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True)
        return (bias[slice(*queries), slice(*keys)] for queries, keys in blocks)


@dataclass
class BlockDiagonalMask(_Packed):
    """Sequences are packed end to end in a batch of 1, and each attends only to itself.

    >>> crops = [torch.ones(2, 5, 1, 8), torch.ones(4, 3, 1, 8)]
    >>> mask, packed = BlockDiagonalMask.from_tensor_list(crops)
    >>> tuple(packed.shape), [tuple(x.shape) for x in mask.split(packed)]
    ((1, 22, 1, 8), [(2, 5, 1, 8), (4, 3, 1, 8)])
    """

    _batch_sizes: Sequence[int] | None = None  # of the tensors that `split` returns

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int] | None = None,
        *,
        device: Device = None,
    ) -> Self:
        """The mask for sequences of these lengths. The keys' default to the queries'."""
        return cls(*_offsets(q_seqlen, q_seqlen if kv_seqlen is None else kv_seqlen, device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        """The mask for batches `(B, S, ...)` of several sizes, and them as `(1, total, ...)`."""
        return cls._from_batches(tensors, tensors), _pack(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple[Self, Tensor, Tensor, Tensor | None]:
        """`from_tensor_list` for keys and values whose lengths differ from the queries'."""
        q, k, v = (
            [tuple(x.shape[:2]) for x in side]
            for side in (tensors_q, tensors_k, tensors_k if tensors_v is None else tensors_v)
        )
        if k != v or [batch for batch, _ in q] != [batch for batch, _ in k]:
            raise ValueError(
                "the lists must have the same batch sizes, and keys and values the same lengths; "
                f"their (batch size, length) are {q}, {k} and {v}"
            )
        values = None if tensors_v is None else _pack(tensors_v)
        return cls._from_batches(tensors_q, tensors_k), _pack(tensors_q), _pack(tensors_k), values

    @classmethod
    def _from_batches(cls, queries: Sequence[Tensor], keys: Sequence[Tensor]) -> Self:
        q, k = ([x.shape[1] for x in side for _ in range(len(x))] for side in (queries, keys))
        return cls(*_offsets(q, k, queries[0].device), [len(x) for x in queries])

    def split_queries(self, tensor: Tensor) -> Sequence[Tensor]:
        """Undoes the packing of the queries, for any tensor `(1, total, ...)`."""
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    split = split_queries

    def split_kv(self, tensor: Tensor) -> Sequence[Tensor]:
        """Undoes the packing of the keys."""
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(*self._fields())

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return BlockDiagonalCausalFromBottomRightMask(*self._fields())

    def make_local_attention(self, window_size: int) -> "BlockDiagonalCausalLocalAttentionMask":
        return BlockDiagonalCausalLocalAttentionMask(*self._fields(), window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionFromBottomRightMask":
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*self._fields(), window_size)

    def _fields(self) -> tuple[_SeqLenInfo, _SeqLenInfo, Sequence[int] | None]:
        return self.q_seqinfo, self.k_seqinfo, self._batch_sizes


class BlockDiagonalCausalMask(BlockDiagonalMask):
    """`BlockDiagonalMask` with each block causal, aligned at its top left."""

    causal, q_offset = True, 0


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    """`BlockDiagonalMask` with each block causal, aligned at its bottom right."""

    causal = True


@dataclass
class BlockDiagonalCausalLocalAttentionMask(_Local, BlockDiagonalCausalMask):
    """`BlockDiagonalCausalMask` with a sliding window."""

    _window_size: int = 0


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(
    _Local, BlockDiagonalCausalFromBottomRightMask
):
    """`BlockDiagonalCausalFromBottomRightMask` with a sliding window."""

    _window_size: int = 0


@dataclass
class BlockDiagonalPaddedKeysMask(_Packed):
    """Packed queries attend to a KV cache, in which every sequence has the same number of slots."""

    k_seqinfo: _PaddedSeqLenInfo

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: object = None,  # xformers ignores it too
        *,
        device: Device = None,
    ) -> Self:
        """The mask for sequences that have filled `kv_seqlen` of their `kv_padding` slots."""
        keys = _PaddedSeqLenInfo.from_seqlens_padded(kv_seqlen, kv_padding, device=device)
        return cls(_offsets(q_seqlen, keys.seqlen_py, device)[0], keys)


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    """`BlockDiagonalPaddedKeysMask`, where the queries are each sequence's last tokens."""

    causal = True


def _offsets(
    queries: Sequence[int], keys: Sequence[int], device: Device
) -> tuple[_SeqLenInfo, _SeqLenInfo]:
    if len(queries) != len(keys):
        raise ValueError(
            f"q_seqlen and kv_seqlen must be equally long, got {len(queries)} and {len(keys)}"
        )
    q_seqinfo, k_seqinfo = (_SeqLenInfo.from_seqlens(x, device=device) for x in (queries, keys))
    return q_seqinfo, k_seqinfo


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten(0, 1) for x in tensors])[None]
