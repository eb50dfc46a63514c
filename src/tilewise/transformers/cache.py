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
    """Memory that a layer's keys, or its values, are a view of. No row is written twice."""

    def __init__(self) -> None:
        self.memory, self.stop = torch.empty(0, 0, 0, 0), 0  # the rows written so far

    def join(self, stored: Tensor, new: Tensor) -> Tensor:
        """`torch.cat([stored, new], dim=2)`, which moves `stored` only if it has to."""
        batch, heads, added, size = new.shape
        kept = stored.shape[2] if stored.ndim == 4 else 0
        if kept and stored.shape != (batch, heads, kept, size):
            raise ValueError(f"cannot append {tuple(new.shape)} to {tuple(stored.shape)}")
        length = kept + added
        wanted = length + max(MIN_ROOM, length // 4)
        # The upper bound lets a sliding layer give back the memory of a long prompt.
        fits = self.stop + added <= self.memory.shape[2] <= 2 * wanted
        if not (fits and 0 < kept <= self.stop and self._can_extend(stored, new)):
            dtype = torch.promote_types(stored.dtype, new.dtype) if kept else new.dtype
            self.memory, self.stop = new.new_empty(batch, heads, wanted, size, dtype=dtype), kept
            if kept:
                self.memory[:, :, :kept] = stored
        self.memory.narrow(2, self.stop, added).copy_(new)
        self.stop += added
        return self.memory.narrow(2, self.stop - length, length)

    def _can_extend(self, stored: Tensor, new: Tensor) -> bool:
        """`stored` must be the last rows written: true after sliding, but not after a crop."""
        memory, kept = self.memory, stored.shape[2]
        return (
            (new.dtype, stored.device) == (memory.dtype, memory.device)
            and (torch.is_inference_mode_enabled() or not memory.is_inference())
            and stored.is_set_to(memory.narrow(2, self.stop - kept, kept))
        )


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
