"""The types in the public functions' signatures, for type checkers and editors.

What a function returns depends on `return_lse` and `return_max`, so it has four overloads: for
neither, for each of the two, and for flags that are only known at run time. The overloads take the
other options from the dicts here, which a test keeps equal to the functions' own arguments.
"""

from collections.abc import Callable
from typing import Any, Literal, Protocol, TypedDict, TypeVar

Layout = Literal["bhsd", "bshd"]
Backend = Literal["cpu", "triton", "composite"]
Window = int | tuple[int | None, int | None] | None
Range = tuple[Any, Any] | None
MaskMod = Callable[[Any, Any, Any, Any], Any]  # (b, h, q_idx, kv_idx)
ScoreMod = Callable[[Any, Any, Any, Any, Any], Any]  # (score, b, h, q_idx, kv_idx)
On = Literal[True]
Off = Literal[False]


class Shaped(Protocol):
    """A NumPy array, a torch tensor or a JAX array. Naming them would need all three installed."""

    @property
    def shape(self) -> Any: ...


A = TypeVar("A", bound=Shaped)  # the type of q, which is also that of the results


class _Scores(TypedDict, total=False):
    causal: bool
    scale: float | None
    softcap: float | None
    alibi_slopes: Any
    sinks: Any
    mask_mod: MaskMod | None
    score_mod: ScoreMod | None
    backend: Backend | None


class _Common(_Scores, total=False):
    window: Window


class _Uncached(TypedDict, total=False):
    q_offset: Any
    k_offset: Any
    dropout: float
    seed: Any


class _Selected(TypedDict, total=False):
    key_indices: Any
    key_block: int


class _Batched(_Selected, total=False):
    mask: Any
    bias: Any
    k_range: Range
    layout: Layout


class WeightOptions(_Common, _Uncached, _Batched, total=False):
    """The options of `attention_weights` and `key_mass`."""

    q_range: Range
    broadcast_dropout: bool
    check_finite: bool


class AttentionOptions(WeightOptions, total=False):
    """The options of `attention`."""

    lse_base: float


class VarlenOptions(_Common, _Uncached, total=False):
    """The options of `varlen_attention`."""

    broadcast_dropout: bool
    lse_base: float
    check_finite: bool


class StepOptions(_Scores, _Selected, total=False):
    """The options of a `KVCache` step's `attend`."""

    window: int | None
    lse_base: float
    check_finite: bool


class CachedOptions(_Common, _Batched, total=False):
    """The options of `cached_attention`."""

    k_new: Any
    v_new: Any
    block_table: Any
    cu_seqlens_q: Any
    k_scale: Any
    v_scale: Any
    lse_base: float
    check_finite: bool
    check_slots: bool


class _Distributed(_Common, total=False):
    group: Any
    layout: Layout
    lse_base: float


class RingOptions(_Distributed, _Uncached, total=False):
    """The options of `distributed.attention`."""

    cu_seqlens: Any


class SplitCacheOptions(_Distributed, total=False):
    """The options of `distributed.cached_attention`."""

    k_new: Any
    v_new: Any
