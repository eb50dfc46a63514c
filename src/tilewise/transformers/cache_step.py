"""Runs a model's attention layers on a step of a `KVCache`, when the model gets `cache_step`.

The model sees one row of packed tokens and no cache of its own. Its attention calls fill the
cache's layers in the order in which they are made, so no layer has to know its number.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

from tilewise.rules.trace import trace
from tilewise.transformers.mask import LazyMask
from tilewise.transformers.pattern import pattern_of
from tilewise.transformers.structure import for_every_head

_CALL = "model(ids[None], position_ids=step.positions[None], use_cache=False, cache_step=step)"
_WRONG_POSITIONS = f"position_ids must be the positions of cache_step: call {_CALL}"


class Reach(NamedTuple):
    """How far back a causal layer looks."""

    window: int | None = None
    chunk: int | None = None  # a query sees only the keys of its own chunk of this many positions


class _Progress:
    """What one forward pass has done so far with its step."""

    def __init__(self) -> None:
        self.stored: list[tuple[weakref.ref[Tensor], weakref.ref[Tensor]]] = []  # for each layer
        self.reaches: dict[Callable[..., Any], Reach] = {}  # by mask function
        self.position_ids: Tensor | None = None  # the latest that were checked
        self.encoded = False  # whether an image or audio encoder has run

    def layer_of(self, key: Tensor, value: Tensor) -> int:
        """The layer that has stored these very tensors, as in Gemma 3n, or else the next one."""
        for layer, (stored_key, stored_value) in enumerate(self.stored):
            if stored_key() is key and stored_value() is value:
                return layer
        return len(self.stored)


_PROGRESS: weakref.WeakKeyDictionary[Any, _Progress] = weakref.WeakKeyDictionary()


def _progress_of(step: Any) -> _Progress:
    if not hasattr(step, "attend"):
        raise TypeError(
            "cache_step must be the step of `with cache.step(tokens) as step`, "
            f"got {type(step).__name__}"
        )
    return _PROGRESS.get(step) or _PROGRESS.setdefault(step, _Progress())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def note_encoder(step: Any) -> None:
    """Remembers that some of the step's tokens stand for an image or a sound."""
    _progress_of(step).encoded = True


def check_servable(
    module: torch.nn.Module, causal: bool, unserved: list[str], sinks: Tensor | None
) -> None:
    """Raises if the layer asks for what a cache cannot give, such as an `unserved` keyword."""
    if not causal:
        raise _refusal(module, "it is not causal, so earlier tokens would have to see later ones")
    if sinks is not None and sinks.ndim > 1:
        raise _refusal(module, "it has a sink for each query")
    if unserved:
        advice = "; call model.eval()" if unserved[0] == "dropout" else ""
        raise _refusal(module, f"a KVCache cannot apply {unserved[0]}{advice}")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_on_step(
    step: Any,
    module: torch.nn.Module,
    qkv: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    position_ids: Any,
    options: dict[str, Any],
) -> Tensor:
    """Appends the layer's keys and values to the cache, and returns `(1, tokens, Hq, Dv)`.

    Args:
        qkv: `(1, heads, tokens, size)` each.
        options: `scale`, `softcap` and `sinks`, and the layer's own `window` if it has no mask.
    """
    progress, (query, key, value) = _progress_of(step), qkv
    if position_ids is None:
        _check_unseen_positions(step, progress, module)
    _check_inputs(step, progress, qkv, position_ids)
    layer = progress.layer_of(key, value)
    if layer >= len(step.windows):
        raise ValueError(
            f"cache_step has no layer left for {type(module).__name__}, since its cache has only "
            f"{layer}. Run the model once in a step, on a cache from cache_for(model)"
        )
    reach = Reach(options.get("window")) if mask is None else _reach(module, mask, progress)
    options = options | _visibility(reach, step.windows[layer])

    q = _fill_rows(query[0].transpose(0, 1), key.shape[2])
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        q = _retune(module, q, step.positions)
    is_new = layer == len(progress.stored)
    kv = (key[0].transpose(0, 1), value[0].transpose(0, 1)) if is_new else ()
    try:
        out: Tensor = step.attend(layer, q, *kv, **options)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"the cache of cache_step does not fit {type(module).__name__}; "
            f"make it with cache_for(model). In layer {layer}, {error}"
        ) from None
    if is_new:
        progress.stored.append((weakref.ref(key), weakref.ref(value)))
    return out[None, len(out) - query.shape[2] :]


def _refusal(module: torch.nn.Module, reason: str) -> ValueError:
    return ValueError(f"{type(module).__name__} cannot run on cache_step: {reason}")


def _check_unseen_positions(step: Any, progress: _Progress, module: torch.nn.Module) -> None:
    """For a model that keeps `position_ids` from its attention function, as Llama 4 does."""
    if "positions" not in vars(step):  # a cached property, so nobody has read it
        raise ValueError(_WRONG_POSITIONS)
    # Such a model shows its layers the first of four rows, and nothing if it has fewer rows.
    rotary = getattr(getattr(module, "config", None), "rope_parameters", None) or ()
    if progress.encoded and "mrope_section" in rotary:
        raise _refusal(
            module,
            "the tokens of its images have rotary positions of their own, so position_ids must be "
            "(4, 1, tokens): step.positions, and then the three rows of the model's get_rope_index",
        )


def _check_inputs(
    step: Any, progress: _Progress, qkv: tuple[Tensor, Tensor, Tensor], position_ids: Any
) -> None:
    (batch, _, q_len, _), k_len, tokens = qkv[0].shape, qkv[1].shape[2], len(step.positions)
    if batch != 1 or k_len != tokens:
        if k_len > q_len == tokens:
            raise ValueError(
                f"with cache_step, the model must have no cache of its own: call {_CALL}"
            )
        raise ValueError(
            f"input_ids must have the shape (1, {tokens}), with the new tokens of cache_step's "
            f"sequences end to end, but the model ran on ({batch}, {q_len}) tokens"
        )
    if torch.is_grad_enabled() and any(x.requires_grad for x in qkv):
        raise ValueError("cache_step gives no gradients; call the model under torch.no_grad()")
    # Without them a model counts from 0, and gives wrong results but no error.
    if isinstance(position_ids, Tensor) and position_ids is not progress.position_ids:
        given = position_ids.flatten()
        if position_ids.ndim <= 2 and given.tolist() != step.positions.tolist():
            raise ValueError(_WRONG_POSITIONS)
        progress.position_ids = position_ids


def _reach(module: torch.nn.Module, mask: Tensor, progress: _Progress) -> Reach:
    """Reads the model's mask function. The mask itself would cover only the new tokens."""
    if not isinstance(mask, LazyMask) or mask.contents.values.exposed:
        raise _refusal(
            module,
            "it got a 4-D attention_mask, from the caller or from the model's own code, "
            "and such a mask does not cover the cached tokens",
        )
    request = mask.contents.values.original
    if request.mask_function not in progress.reaches:
        if request.attention_mask is not None and not request.attention_mask.all():
            raise ValueError(
                "attention_mask hides tokens, but the tokens of cache_step have no padding; "
                "leave attention_mask out"
            )
        reach = _read_function(request.mask_function, mask.device)
        if reach is None:
            raise _refusal(
                module,
                "its mask is not a causal mask, a sliding window or causal chunks. "
                "It may be bidirectional, or join the tokens of an image",
            )
        progress.reaches[request.mask_function] = reach
    return progress.reaches[request.mask_function]


def _read_function(function: Callable[..., Any], device: torch.device) -> Reach | None:
    """None for any other mask. The step keeps sequences apart, so packing is left out."""
    if function is causal_mask_function:
        return Reach()
    try:
        rules, numbers, arrays = trace(
            for_every_head(function), None, torch.empty(0, device=device)
        )
    except (TypeError, ValueError, AttributeError):  # it uses something that a rule cannot
        return None
    pattern = None if rules is None else pattern_of(rules.text)
    if pattern is None or not (pattern.complete and pattern.causal):
        return None
    if pattern.around or pattern.first or any(arrays[start].any() for start, *_ in pattern.chunks):
        return None
    chunks = {int(numbers[place]) for _, *places in pattern.chunks for place in places}
    windows = [int(numbers[place]) for place in pattern.behind]
    if len(chunks) > 1:
        return None
    return Reach(min([*windows, *chunks], default=None), min(chunks, default=None))


def _visibility(reach: Reach, cached_window: int | None) -> dict[str, Any]:
    """The options of `Step.attend`. The cache's own window applies if it is the narrower."""
    window, chunk = reach
    options: dict[str, Any] = {"window": window and min(window, cached_window or window)}
    if chunk is not None:
        options["mask_mod"] = lambda b, h, q_idx, kv_idx: q_idx // chunk == kv_idx // chunk
    return options


def _fill_rows(q: Tensor, tokens: int) -> Tensor:
    """With `logits_to_keep`, Gemma 4 gives its last layers only the last tokens' queries."""
    return q if len(q) == tokens else torch.nn.functional.pad(q, (0, 0, 0, 0, tokens - len(q), 0))


def _retune(module: Any, q: Tensor, positions: Tensor) -> Tensor:
    """Llama 4 scales each query by its row in the batch, where its position is meant."""
    both = torch.stack([positions, torch.arange(len(q), device=q.device)])
    wanted, applied = ((both + 1) // module.floor_scale).log1p() * module.attn_scale + 1
    retuned: Tensor = q * (wanted / applied)[:, None, None]
    return retuned.to(q.dtype)
