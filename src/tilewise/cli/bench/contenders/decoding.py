"""Decoding loops, in tilewise and in torch. Every step sees one more key than the last."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial

import numpy as np

import tilewise
from tilewise.cli.bench.arrays import Array, Attend, Put, Step
from tilewise.cli.bench.inputs import Inputs, aligned_copy

Layer = tuple[Array, Array, float | None]  # the keys, the values and the scale


def views(attend: Attend, inputs: Inputs, put: Put) -> Iterator[Step]:
    """`attend` on ever longer views of one sequence's keys and values."""
    q = put(inputs.operands["q"])

    def step(layers: list[Layer]) -> Array:
        for k, v, scale in layers:
            out = attend(q, k, v, scale=scale)
        return out

    layers = _layers(inputs, put)
    for (length,) in inputs.workload.schedule:
        yield partial(step, [(k[:, :, :length], v[:, :, :length], scale) for k, v, scale in layers])


def cached_attention(inputs: Inputs, put: Put) -> Iterator[Step]:
    """`tilewise.cached_attention` appends to one sequence, and attends to it."""
    q, layers = put(inputs.operands["q"]), _layers(inputs, put)

    def step(stored: int, k_new: Array, v_new: Array) -> Array:
        for k, v, scale in layers:
            out = tilewise.cached_attention(q, k, v, stored, k_new=k_new, v_new=v_new, scale=scale)
        return out

    for (length,), k_new, v_new in _new_tokens(inputs):
        yield partial(step, length - 1, put(k_new[:, :, None]), put(v_new[:, :, None]))


def kv_cache(inputs: Inputs, put: Put) -> Iterator[Step]:
    """A whole step of a `tilewise.KVCache`, its bookkeeping included."""
    w, q = inputs.workload, put(inputs.operands["q"][:, :, 0])
    cache = tilewise.KVCache(layers=w.layers, kv_heads=w.heads[1], head_size=w.dim, dtype=q.dtype)
    prompts: dict[Hashable, int] = {name: length - 1 for name, length in enumerate(w.schedule[0])}
    in_prompt = np.arange(w.keys) < np.array([*prompts.values()])[:, None]
    k, v = (put(inputs.operands[name].swapaxes(1, 2)[in_prompt]) for name in "kv")
    for name in prompts:
        cache.add(name)
    with cache.step(prompts) as prefill:
        for layer in range(w.layers):
            prefill.attend(layer, k, k, v, window=1)  # only the append matters here
    one_each, scales = dict.fromkeys(prompts, 1), list(enumerate(w.scales))

    def step(k_new: Array, v_new: Array) -> Array:
        with cache.step(one_each) as forward:
            for layer, scale in scales:
                out = forward.attend(layer, q, k_new, v_new, scale=scale)
        return out[:, :, None]

    for _, k_new, v_new in _new_tokens(inputs):
        yield partial(step, put(k_new), put(v_new))


def torch_single(sdpa: Attend, inputs: Inputs, put: Put) -> Iterator[Step]:
    """torch appends to one sequence's preallocated arrays, and attends to views of them."""
    q, layers = put(inputs.operands["q"]), _layers(inputs, put)

    def step(length: int, k_new: Array, v_new: Array) -> Array:
        for k, v, scale in layers:
            k.select(2, length - 1).copy_(k_new)
            v.select(2, length - 1).copy_(v_new)
            out = sdpa(q, k.narrow(2, 0, length), v.narrow(2, 0, length), scale=scale)
        return out

    for (length,), k_new, v_new in _new_tokens(inputs):
        yield partial(step, length, put(k_new), put(v_new))


def torch_batch(
    for_lengths: Callable[[tuple[int, ...], Array], Attend], inputs: Inputs, put: Put
) -> Iterator[Step]:
    """torch appends to a batch's preallocated arrays. `for_lengths` gives each step's attention."""
    q, layers = put(inputs.operands["q"]), _layers(inputs, put)
    sequences = put(np.arange(inputs.workload.batch))

    def step(attend: Attend, slots: Array, k_new: Array, v_new: Array) -> Array:
        for k, v, scale in layers:
            k[sequences, :, slots], v[sequences, :, slots] = k_new, v_new
            out = attend(q, k, v, scale=scale)
        return out

    for lengths, k_new, v_new in _new_tokens(inputs):
        slots = put(np.array(lengths) - 1)
        yield partial(step, for_lengths(lengths, q), slots, put(k_new), put(v_new))


def _layers(inputs: Inputs, put: Put) -> list[Layer]:
    """Each layer has its own copy of the cache, with zeros where tokens are yet to be appended."""
    w = inputs.workload

    def copy(name: str) -> Array:
        x = aligned_copy(inputs.operands[name])
        for sequence, length in enumerate(w.schedule[0] if w.append else ()):
            x[sequence, :, length - 1 :] = 0
        return put(x)

    return [(copy("k"), copy("v"), scale) for scale in w.scales]


def _new_tokens(inputs: Inputs) -> Iterator[tuple[tuple[int, ...], Array, Array]]:
    """Each step's lengths, and the last key and value of each sequence: (batch, heads, size)."""
    w, k, v = inputs.workload, inputs.operands["k"], inputs.operands["v"]
    for lengths in w.schedule:
        last = np.arange(w.batch), slice(None), np.array(lengths) - 1
        yield lengths, k[last], v[last]
