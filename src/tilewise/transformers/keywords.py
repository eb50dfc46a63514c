"""Finds out which keywords affect a layer's attention.

A model hands every keyword of a batch to every attention layer, so most of them mean nothing
there. To tell which do, this module reads the code of the layer and of its eager attention.
"""

import inspect
import sys
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from transformers.utils.output_capturing import _active_collector

# tilewise ignores the names in here, even if a model's eager attention reads them.
UNRELATED_KEYWORDS: set[str] = set()

# Continuous batching gives these to transformers' own attention functions.
_REFUSED = ("block_table", "cache_seqlens", "k_cache", "v_cache")

_SERVED = {
    *("scaling", "dropout", "softcap", "is_causal", "sliding_window", "position_bias", "s_aux"),
    *("sinks", "indices", "block_indices", "cu_seq_lens_q", "cu_seq_lens_k", "output_attentions"),
}

# torch.compile can call a function that it finds here, but not one inside a constant result.
_EAGER_FUNCTIONS = SimpleNamespace()


class LayerCode(NamedTuple):
    """What the source of a layer's class says about its calls."""

    eager: str | None  # the name to give `eager_function`, if the model has eager attention
    eager_takes: tuple[str, ...] | None  # its keywords; None if it takes any
    eager_only: tuple[str, ...]  # the keywords that it reads and tilewise does not serve
    unserved: tuple[str, ...]  # those, and the ones that no layer may get
    has_sinks: bool  # whether `sinks` is the layer's own keyword, and not a column of the batch
    has_indices: bool  # the same for `indices`
    has_offsets: bool  # whether `cu_seq_lens_q` is always the layer's own
    mask_repeats_indices: bool = False  # whether its mask is only a dense copy of `indices`


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def code_of(layer_class: type) -> LayerCode:
    return _read_class(layer_class)


def eager_function(key: str) -> Any:
    return getattr(_EAGER_FUNCTIONS, key)


def collecting_weights() -> bool:
    """Whether the model was called with `output_attentions`, which GPT-2 and OPT do not pass on."""
    if torch.compiler.is_dynamo_compiling() and not _active_collector.compiling:
        return False  # only a part of the model is compiled, and it cannot read a ContextVar
    collected = _active_collector.get()  # type: ignore[no-untyped-call]
    return bool(collected) and any("attentions" in name for name in collected)


@cache
def _read_class(layer_class: type) -> LayerCode:
    bases = [base for base in layer_class.__mro__ if base not in torch.nn.Module.__mro__]
    members = [inspect.unwrap(x) for base in bases for x in vars(base).values() if callable(x)]
    methods = [x for x in members if isinstance(x, FunctionType)]
    eager = next(_eager_functions(bases, methods), None)
    if eager is None:
        return LayerCode(
            None, None, (), _REFUSED, has_sinks=True, has_indices=True, has_offsets=False
        )

    parameters = list(inspect.signature(eager).parameters.values())[5:]  # those after the mask
    named = tuple(x.name for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
    takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters)
    read = {*named, *(_strings(inspect.unwrap(eager).__code__) if takes_any else ())}
    passed = {x for method in methods for x in _strings(method.__code__)}
    names = passed.union(*(method.__code__.co_names for method in methods))
    eager_only = tuple(sorted(read - _SERVED))
    setattr(_EAGER_FUNCTIONS, key := f"function_{id(eager)}", eager)
    return LayerCode(
        key,
        eager_takes=None if takes_any else named,
        eager_only=eager_only,
        unserved=eager_only + _REFUSED,
        has_sinks="sinks" in read | passed,
        has_indices="indices" in read | passed,
        # Vision towers pass their own offsets to flash attention alone.
        has_offsets="cu_seq_lens_q" in passed and not any("flash_attention" in x for x in names),
        mask_repeats_indices="build_attention_mask_from_topk" in names,
    )


def _eager_functions(bases: list[type], methods: list[FunctionType]) -> Iterator[FunctionType]:
    """The candidates, starting with those that the layer names, since each tower may have one."""
    for method in methods:
        cells = zip(method.__code__.co_freevars, method.__closure__ or (), strict=True)
        named = {x: method.__globals__.get(x) for x in method.__code__.co_names if "eager" in x}
        named |= {x: cell.cell_contents for x, cell in cells if "eager" in x}
        yield from (y for x, y in named.items() if "att" in x and isinstance(y, FunctionType))
    for base in bases:
        if found := getattr(sys.modules.get(base.__module__), "eager_attention_forward", None):
            yield found


def _strings(constant: Any) -> Iterator[str]:
    """The identifiers among a function's constants: the keywords that it passes or looks up."""
    if isinstance(constant, str) and constant.isidentifier():
        yield constant
    elif isinstance(constant, CodeType | tuple):
        for part in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _strings(part)
