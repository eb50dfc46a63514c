"""A cache for `generate` that appends in place, where `DynamicCache` copies itself every step."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.utils.import_utils import is_jit_tracing

from tilewise.arrays.torch.watchers import exporting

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
        _change_layers(self, _IN_PLACE)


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
        """Whether `stored` is the last rows written, as after sliding but not after a crop."""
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
        traced = torch.compiler.is_compiling() or is_jit_tracing()
        if traced or torch.is_grad_enabled() or key_states.ndim != 4:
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

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle leaves out the spare room, which holds uninitialised memory."""
        tensors = {name: x.clone() for name, x in vars(self).items() if isinstance(x, Tensor)}
        return vars(self) | tensors | {"_buffers": None}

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
_DYNAMIC = {ours: theirs for theirs, ours in _IN_PLACE.items()}


def _change_layers(cache: Any, classes: dict[Any, type]) -> None:
    replicated = cache.layer_class_to_replicate
    cache.layer_class_to_replicate = classes.get(replicated, replicated)
    for layer in cache.layers:
        layer.__class__ = classes.get(type(layer), type(layer))


def register_for_export() -> None:
    """Makes torch flatten an `InPlaceCache` whenever it would flatten a `DynamicCache`."""
    pytree.register_pytree_node(
        InPlaceCache,
        lambda cache: _flatten(cache, "flatten_fn"),
        _unflatten,
        serialized_type_name="tilewise.transformers.InPlaceCache",
        flatten_with_keys_fn=lambda cache: _flatten(cache, "flatten_with_keys_fn"),
    )


def _flatten(cache: InPlaceCache, method: str) -> Any:
    if DynamicCache not in pytree.SUPPORTED_NODES:
        if exporting():
            raise TypeError(
                "to export with an InPlaceCache, as with a DynamicCache, first call "
                "transformers.integrations.executorch.register_dynamic_cache_export_support()"
            )
        return [], cache  # a copy, as a hook's `tree_map` would make, would lose the appends
    dynamic: Any = copy.copy(cache)
    dynamic.__class__, dynamic.layers = DynamicCache, [_alias(x) for x in cache.layers]
    _change_layers(dynamic, _DYNAMIC)
    return getattr(pytree.SUPPORTED_NODES[DynamicCache], method)(dynamic)


def _alias(layer: Any) -> Any:
    """Another layer with the very same tensors, and no buffers."""
    alias = object.__new__(type(layer))
    vars(alias).update({name: x for name, x in vars(layer).items() if name != "_buffers"})
    return alias


def _unflatten(children: Any, context: Any) -> Any:
    if isinstance(context, InPlaceCache):
        return context
    cache = pytree.SUPPORTED_NODES[DynamicCache].unflatten_fn(children, context)
    cache.__class__ = InPlaceCache
    _change_layers(cache, _IN_PLACE)
    return cache
