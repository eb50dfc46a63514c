"""A cache for `generate` that appends in place, where `DynamicCache` copies itself every step."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

MIN_ROOM = 256  # tokens; a buffer has this much room to grow, or a quarter of what it holds


class InPlaceCache(DynamicCache):
    """A `DynamicCache`, with its arguments, whose layers keep room for the tokens to come.

    A layer's `keys` and `values` are `(B, Hkv, S, D)` views of larger buffers. It appends in place
    when gradients are off, as in `generate`. Layers of other kinds, such as recurrent ones, stay
    as transformers makes them.

    >>> cache, token = InPlaceCache(), torch.ones(1, 2, 1, 8)
    >>> with torch.no_grad():
    ...     before, _ = cache.update(token, token, layer_idx=0)
    ...     after, _ = cache.update(token, token, layer_idx=0)
    >>> after.shape, after.data_ptr() == before.data_ptr()
    (torch.Size([1, 2, 2, 8]), True)
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.layer_class_to_replicate is DynamicLayer:
            self.layer_class_to_replicate = _Layer
        for layer in self.layers:
            layer.__class__ = _IN_PLACE.get(type(layer), type(layer))


class _Buffer:
    """Memory that a layer's keys, or its values, are a view of."""

    def __init__(self) -> None:
        self.memory = torch.empty(0)

    def join(self, stored: Tensor, new: Tensor) -> Tensor:
        """`torch.cat([stored, new], dim=2)`, which moves `stored` only if it has to."""
        kept, added = stored.shape[2] if stored.ndim == 4 else 0, new.shape[2]
        start = self._find(stored, new)
        if start is None or start + kept + added > self.memory.shape[2]:
            batch, heads, _, size = new.shape
            if kept and (*stored.shape[:2], stored.shape[3]) != (batch, heads, size):
                raise ValueError(f"cannot append {tuple(new.shape)} to {tuple(stored.shape)}")
            capacity = kept + added + max(MIN_ROOM, (kept + added) // 4)
            dtype = torch.promote_types(stored.dtype, new.dtype) if kept else new.dtype
            self.memory, start = new.new_empty(batch, heads, capacity, size, dtype=dtype), 0
            if kept:
                self.memory[:, :, :kept] = stored
        self.memory.narrow(2, start + kept, added).copy_(new)
        return self.memory.narrow(2, start, kept + added)

    def _find(self, stored: Tensor, new: Tensor) -> int | None:
        """The row where `stored` begins. Cropping and sliding keep it here; reordering does not."""
        memory = self.memory
        if stored.stride() != memory.stride() or not stored.numel() or new.dtype != memory.dtype:
            return None
        batch, heads, capacity, size = memory.shape
        if stored.shape[:2] != (batch, heads) or new.shape != (batch, heads, new.shape[2], size):
            return None
        if memory.is_inference() and not torch.is_inference_mode_enabled():
            return None
        start = (stored.data_ptr() - memory.data_ptr()) // (size * memory.itemsize)
        return start if 0 <= start < capacity else None


class _Layer(DynamicLayer):
    _buffers: tuple[_Buffer, _Buffer] | None = None

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or key_states.ndim != 4:
            return super().update(key_states, value_states, *args, **kwargs)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        return self._append(key_states, value_states)

    def _append(self, new_keys: Tensor, new_values: Tensor) -> tuple[Tensor, Tensor]:
        assert self.keys is not None and self.values is not None
        self._buffers = self._buffers or (_Buffer(), _Buffer())
        keys = self._buffers[0].join(self.keys, new_keys)
        self.keys, self.values = keys, self._buffers[1].join(self.values, new_values)
        return self.keys, self.values

    def offload(self) -> None:
        super().offload()  # type: ignore[no-untyped-call]
        self._buffers = None

    def reset(self) -> None:
        super().reset()
        self._buffers = None


class _SlidingLayer(_Layer, DynamicSlidingWindowLayer):  # type: ignore[no-untyped-call]
    def _append(self, new_keys: Tensor, new_values: Tensor) -> tuple[Tensor, Tensor]:
        visible, _ = self.get_mask_sizes(new_keys.shape[2])
        keys, values = super()._append(new_keys, new_values)
        self.cumulative_length += new_keys.shape[2]
        if not self.record_past:
            first = max(keys.shape[2] - self.sliding_window + 1, 0)
            self.keys, self.values = keys[:, :, first:], values[:, :, first:]
        return keys[:, :, -visible:], values[:, :, -visible:]


_IN_PLACE: dict[type, type] = {DynamicLayer: _Layer, DynamicSlidingWindowLayer: _SlidingLayer}
