"""A stand-in for the `attention_fn` of Flax's attention layers, in linen and in nnx."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes

import tilewise
from tilewise.jax import dropout_options, floating

__all__ = ["dot_product_attention"]


def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    *,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: None = None,
    qk_attn_weights_einsum: None = None,
    attn_weights_value_einsum: None = None,
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
    is_causal: bool = False,
) -> jax.Array:
    """Flax's `dot_product_attention`, without the score matrix.

    Its results differ in two ways. A row that sees no key gives zeros, where Flax gives the mean of
    the values. And dropout has Flax's rate, but drops different weights for the same PRNG key.

    Args:
        query: `(..., Sq, Hq, D)`.
        key, value: `(..., Sk, Hkv, D)` and `(..., Sk, Hkv, Dv)`, where Hkv divides Hq.
        bias: broadcasts to `(..., Hq, Sq, Sk)`, and is added to the scores.
        mask: broadcasts likewise. It may have any dtype; a 0 or False hides the key.
        broadcast_dropout: use one dropout pattern for the whole batch and all heads.
        dropout_rng, dropout_rate, deterministic: dropout's PRNG key, rate and off switch.
        dtype: that of the result; by default the inputs' common one.
        precision: has no effect, since the products are always taken at full precision.
        module: if given, it sows the weights, before dropout, as "attention_weights".
        force_fp32_for_softmax: widens the results to float32, as in linen. The softmax itself is
            never narrower than that.
        einsum_dot_general, qk_attn_weights_einsum, attn_weights_value_einsum: must be None.
        promote_dtype: casts the inputs, as in nnx.
        is_causal: query i sees the keys up to i.

    Returns:
        `(..., Sq, Hq, Dv)`.

    >>> layer = nnx.MultiHeadAttention(
    ...     2, 16, attention_fn=dot_product_attention, decode=False, rngs=nnx.Rngs(0)
    ... )
    >>> layer(jnp.ones((3, 5, 16))).shape
    (3, 5, 16)
    """
    if not einsum_dot_general is qk_attn_weights_einsum is attn_weights_value_einsum is None:
        raise ValueError(
            "einsum_dot_general, qk_attn_weights_einsum and attn_weights_value_einsum must be "
            "None, because tilewise's kernels take both products themselves"
        )
    q, k, v = promote_dtype((query, key, value), dtype=dtype)
    if min(q.ndim, k.ndim, v.ndim) < 3:
        raise ValueError(
            "query, key and value must be (..., length, heads, size), "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
    options: dict[str, Any] = {"layout": "bshd", "causal": is_causal, "q_offset": 0}
    options["mask"] = None if mask is None else jnp.asarray(mask).astype(bool)
    options["bias"] = floating(bias)

    if module is not None:
        weights = tilewise.attention_weights(q, k, **options)
        weights = weights.astype(jnp.float32) if force_fp32_for_softmax else weights
        collection = nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates"
        module.sow(collection, "attention_weights", weights)
    options |= dropout_options(dropout_rate, dropout_rng, broadcast_dropout, deterministic)
    out: jax.Array = tilewise.attention(q, k, v, **options)
    return out.astype(jnp.result_type(out, jnp.float32)) if force_fp32_for_softmax else out
