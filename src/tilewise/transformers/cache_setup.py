"""Makes the `KVCache` that a model needs, or says why the model cannot run on one.

A configuration does not tell which layers share keys, or what sizes reach attention. So the model
runs on a few tokens, and its attention calls are recorded.
"""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise.cache import KVCache
from tilewise.cache.pool import dtype_name
from tilewise.problem.dtypes import cache_dtypes

# What a `KVCache` has no place for, by the names in `layer_types` and of modules and their classes.
_OTHER_STATE = {
    "recurrent": re.compile(r"linear_att|mamba|recurrent|hybrid|rwkv|lstm|deltanet", re.I),
    "convolutional": re.compile(r"^conv$|ShortConv|^Conv1d$"),
    "indexer": re.compile(r"indexe[dr]|compress(ed|or)", re.I),
    "cross-attention": re.compile(r"cross_?att|^encoder_attn$", re.I),
}


def cache_for(model: Any, **settings: Any) -> KVCache:
    """A `KVCache` with the layers, heads, windows, dtype and device of a transformers decoder.

    To learn them, it runs the model twice on four tokens.

    Args:
        model: a decoder that was loaded with `attn_implementation="tilewise"`.
        settings: more arguments of `KVCache`, such as `max_bytes`. A `dtype` may be narrower than
            the model's, and then only the keys and values are rounded. A `window` limits what the
            layers see, in addition to the model's own masks.

    Raises:
        ValueError: if the model has recurrent, convolutional, indexer or cross-attention layers,
            layers with unequal heads, or a mask that a cache cannot apply.

    >>> from transformers import AutoModelForCausalLM, LlamaConfig
    >>> sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    >>> config = LlamaConfig(vocab_size=9, intermediate_size=8, **sizes)
    >>> model = AutoModelForCausalLM.from_config(config, attn_implementation="tilewise")
    >>> cache = cache_for(model)
    >>> cache.add("a")
    >>> ids = torch.tensor([5, 6, 7])
    >>> with torch.no_grad(), cache.step({"a": 3}) as step:
    ...     positions = step.positions[None]
    ...     out = model(ids[None], position_ids=positions, use_cache=False, cache_step=step)
    >>> out.logits.shape, cache.length("a")
    (torch.Size([1, 3, 9]), 3)
    """
    if not hasattr(model, "get_decoder"):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    for name in settings.keys() & {"layers", "kv_heads", "head_size", "value_size", "latent"}:
        raise TypeError(f"cache_for takes {name} from the model, so leave that argument out")
    try:
        _check_modules(model)
        layers = _probe(model)
    except ValueError as error:
        raise ValueError(f"cache_for cannot serve {type(model).__name__}: {error}") from None
    first = layers[0]
    found = {**first.sizes, "device": first.device, "window": [x.window for x in layers]}
    settings = {**found, **settings}
    settings["dtype"] = _check_dtype(settings.get("dtype"), first.dtype)
    return KVCache(layers=len(layers), **settings)


def _check_modules(model: Any) -> None:
    config, decoder = model.config.get_text_config(decoder=True), model.get_decoder()
    names = [(f"layer {i}", x) for i, x in enumerate(getattr(config, "layer_types", None) or ())]
    for path, module in decoder.named_modules():
        if path and not re.search("audio|image|vision", path):  # an encoder keeps no state
            names += [(path, type(module).__name__), (path, path.rpartition(".")[2])]
    if getattr(model.config, "is_encoder_decoder", False):
        raise ValueError("it is an encoder-decoder model, which has cross-attention layers")
    for place, name in names:
        for kind, pattern in _OTHER_STATE.items():
            if pattern.search(name):
                raise ValueError(
                    f"it has {kind} layers ({place} is {name}), "
                    "and a KVCache holds only the keys and values of self-attention"
                )
    if not str(config._attn_implementation).startswith("tilewise"):
        raise ValueError(
            f"it uses attn_implementation={config._attn_implementation!r}; "
            "load it with attn_implementation='tilewise'"
        )


class _Layer(NamedTuple):
    sizes: dict[str, int]  # by the names of `KVCache`'s arguments
    dtype: torch.dtype
    device: torch.device
    window: int | None


class _Recorder:
    """Stands in for a step, and records its layers. Each token attends only to itself."""

    def __init__(self, positions: Tensor) -> None:
        self.positions = positions
        self.layers: list[_Layer] = []
        self.windows: list[None] = [None]  # it always has room for another layer

    def attend(self, layer: int, q: Tensor, *kv: Tensor, window: int | None, **_: Any) -> Tensor:
        if kv:
            k, v = kv
            sizes = {"kv_heads": k.shape[1], "head_size": k.shape[2], "value_size": v.shape[2]}
            self.layers.append(_Layer(sizes, v.dtype, v.device, window))
            self.windows.append(None)
            return v.repeat_interleave(q.shape[1] // v.shape[1], 1)
        shared = self.layers[layer]  # it must keep whatever any of its readers sees
        widest = window and shared.window and max(window, shared.window)
        self.layers[layer] = shared._replace(window=widest)
        return q.new_zeros(*q.shape[:2], shared.sizes["value_size"])


def _record(model: Any, ids: list[int], positions: list[int] | None) -> tuple[list[_Layer], Tensor]:
    """The layers that store keys, in order, and the model's first result for each token."""
    recorder = _Recorder(torch.tensor(positions or range(len(ids)), device=model.device))
    inputs = {"position_ids": recorder.positions[None]} if positions else {}
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            row = torch.tensor([ids], device=model.device)
            result = model(row, **inputs, use_cache=False, cache_step=recorder)
    finally:
        for module in training:
            module.training = True
    return recorder.layers, result[0][0]


def _probe(model: Any) -> list[_Layer]:
    token = model.get_input_embeddings().weight.shape[0] // 2  # unlikely to be a special one
    layers, alone = _record(model, [token - 1, token, token - 1, token - 1], None)
    if not layers:
        raise ValueError(
            "its layers do not hand their keywords to transformers' attention function"
        )
    for number, layer in enumerate(layers):
        if layer.sizes != layers[0].sizes:
            raise ValueError(
                f"its layers have unequal head sizes or counts: layer 0 has {layers[0].sizes}, "
                f"and layer {number} has {layer.sizes}"
            )
        if layer.device != layers[0].device:
            raise ValueError(f"its layers are on several devices, such as {layer.device}")
    # The same token at the same position, in another row and with other neighbours.
    _, packed = _record(model, [token + 1, token + 1, token + 1, token], [0, 1, 0, 1])
    if len(packed) == 4 and _differ(alone[1], packed[3], layers[0].dtype):
        raise ValueError(
            "a token's result changes when the token is packed with others. The model ignores "
            "position_ids, does not count them from 0, or has a state besides keys and values"
        )
    return layers


def _differ(x: Tensor, y: Tensor, dtype: torch.dtype) -> bool:
    """By more than rounding, which may depend on a row's place in a matrix product."""
    tolerance = max(8 * torch.finfo(dtype).eps, 1e-3)
    return bool((x - y).float().norm() > tolerance * x.float().norm())


def _check_dtype(dtype: Any, own: torch.dtype) -> torch.dtype:
    name, allowed = dtype_name(dtype or own), cache_dtypes(dtype_name(own))
    if name not in allowed:
        raise TypeError(
            f"dtype must be {' or '.join(allowed)} for a {allowed[0]} model, got {dtype!r}"
        )
    found: torch.dtype = getattr(torch, name)
    return found
