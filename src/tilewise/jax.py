"""A stand-in for `jax.nn.dot_product_attention`."""

from typing import Any, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import tilewise
from tilewise.requirements import require
from tilewise.typing import Off, On

require("jax")

__all__ = ["dot_product_attention"]


class _Options(TypedDict, total=False):
    scale: Any
    is_causal: bool
    query_seq_lengths: ArrayLike | None
    key_value_seq_lengths: ArrayLike | None
    local_window_size: int | tuple[int, int] | None
    implementation: str | None
    broadcast_dropout: bool
    dropout_rng: Any
    dropout_rate: float
    deterministic: bool


@overload
def dot_product_attention(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, bias: ArrayLike | None = ...,
    mask: ArrayLike | None = ..., *, return_residual: Off = ..., **options: Unpack[_Options],
) -> jax.Array: ...  # fmt: skip
@overload
def dot_product_attention(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, bias: ArrayLike | None = ...,
    mask: ArrayLike | None = ..., *, return_residual: On, **options: Unpack[_Options],
) -> tuple[jax.Array, jax.Array]: ...  # fmt: skip
@overload
def dot_product_attention(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, bias: ArrayLike | None = ...,
    mask: ArrayLike | None = ..., *, return_residual: bool, **options: Unpack[_Options],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...  # fmt: skip
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    broadcast_dropout: bool = True,
    dropout_rng: Any = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention`, without the score matrix.

    Its results differ in one case: a row that sees no key gives zeros and a residual of -inf, where
    JAX gives the mean of the values.

    Args:
        query: `(B, T, N, H)` or `(T, N, H)`.
        key, value: `(B, S, K, H)` or `(S, K, H)`, where K divides N.
        bias, mask: broadcast to `(B, N, T, S)`; in `mask`, True is visible.
        scale: one number, by default `1 / sqrt(H)`. A traced one multiplies `query`, in its dtype.
        is_causal: query i sees the keys up to i.
        query_seq_lengths, key_value_seq_lengths: `(B,)`, the rows that are not padding.
        local_window_size: `(left, right)`, or an int for both; not negative and not traced.
        implementation: None or "xla"; tilewise does the work either way.
        return_residual: also return the log-sum-exp `(B, T, N)`, in the inputs' dtype and with no
            gradient.
        broadcast_dropout, dropout_rng, dropout_rate, deterministic: as in `tilewise.flax`. JAX's
            function lacks these, and a linen layer would silently train without dropout if this
            one did too.

    >>> q = k = jnp.zeros((3, 1, 8))
    >>> v = jnp.arange(3.0).reshape(3, 1, 1)
    >>> dot_product_attention(q, k, v, is_causal=True).ravel().tolist()
    [0.0, 0.5, 1.0]
    """
    if implementation not in (None, "xla"):
        raise ValueError(f"implementation must be None or 'xla', got {implementation!r}")
    q, k, v = _batched("query", query), _batched("key", key), _batched("value", value)
    if len(q) != len(k) or len(k) != len(v):
        raise ValueError(
            f"query, key and value must have one batch size, got {q.shape}, {k.shape} and {v.shape}"
        )
    if hasattr(scale, "item"):
        if scale.size != 1:
            raise ValueError(f"scale must be one number, got shape {scale.shape}")
        if isinstance(scale, jax.core.Tracer):
            q, scale = (q * scale).astype(q.dtype), 1.0
        else:
            scale = scale.item()
    window: Any = local_window_size
    if window is not None and not isinstance(window, (tuple, list)):
        window = (window, window)

    results: Any = tilewise.attention(
        q,
        k,
        v,
        causal=is_causal,
        window=window,
        mask=mask,
        q_range=(None, query_seq_lengths),
        k_range=(None, key_value_seq_lengths),
        q_offset=0,
        scale=scale,
        bias=floating(bias),
        layout="bshd",
        return_lse=return_residual,
        **dropout_options(dropout_rate, dropout_rng, broadcast_dropout, deterministic),
    )
    rows = jnp.shape(query)[:-1]
    if not return_residual:
        return results.reshape(*rows, v.shape[-1])
    out, lse = results
    return out.reshape(*rows, v.shape[-1]), jax.lax.stop_gradient(lse).astype(q.dtype).reshape(rows)


def floating(bias: ArrayLike | None) -> jax.Array | None:
    """JAX and Flax also add a bias of integers."""
    if bias is None:
        return None
    array = jnp.asarray(bias)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array + 0.0


def dropout_options(rate: float, rng: Any, broadcast: bool, deterministic: bool) -> dict[str, Any]:
    """Flax's arguments for dropout, as options of `tilewise.attention`."""
    if deterministic or not rate:
        return {}
    if rng is None:
        raise ValueError(f"dropout_rate={rate} needs dropout_rng, or deterministic=True")
    return {"dropout": float(rate), "seed": rng, "broadcast_dropout": broadcast}


def _batched(name: str, x: ArrayLike) -> jax.Array:
    array = jnp.asarray(x)
    if array.ndim > 4:
        raise ValueError(f"{name} must have 4 axes at most, got shape {array.shape}")
    return array.reshape((1,) * (4 - array.ndim) + array.shape)
