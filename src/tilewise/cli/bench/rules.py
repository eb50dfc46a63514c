"""Well-known attention variants, written as `mask_mod` and `score_mod`.

The benchmark times them, and the tests compare them with the oracle. Each serves self-attention
over any number of tokens, on NumPy, torch or JAX arrays, in tilewise and in FlexAttention alike.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

import tilewise
from tilewise.cli.bench.arrays import Array, Put

DOCUMENTS = 8


@dataclass(frozen=True)
class Rule:
    """The two functions, and the floating-point arrays that they capture."""

    mask_mod: Callable[..., Array] | None = None
    score_mod: Callable[..., Array] | None = None
    learned: dict[str, Array] = field(default_factory=dict)


def document_lengths(tokens: int) -> Array:
    """Unequal lengths that add up to `tokens`. The longest is about ten times the shortest.

    >>> document_lengths(4096).tolist()
    [239, 461, 332, 890, 641, 172, 124, 1237]
    """
    shares = np.geomspace(1, 10, DOCUMENTS)[[2, 4, 3, 6, 5, 1, 0, 7]]
    return np.diff((shares.cumsum() / shares.sum() * tokens).round().astype(np.int64), prepend=0)


def _at(array: Array, *indices: Array) -> Array:
    """`array[indices]`. NumPy cannot be indexed with traced values, so it needs `lookup`."""
    if isinstance(array, np.ndarray):
        return tilewise.lookup(array, *indices)
    return array[indices]


def _normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def documents(tokens: int, heads: int, put: Put) -> Rule:
    """Causal attention within each of several documents."""
    document = put(np.repeat(np.arange(DOCUMENTS), document_lengths(tokens)))
    return Rule(lambda b, h, i, j: (_at(document, i) == _at(document, j)) & (j <= i))


def prefix_lm(tokens: int, heads: int, put: Put) -> Rule:
    """Every query sees the first quarter of the keys, and the rest causally."""
    prefix = tokens // 4
    return Rule(lambda b, h, i, j: (j < prefix) | (j <= i))


def chunks(tokens: int, heads: int, put: Put) -> Rule:
    """Causal attention within each of eight equal chunks."""
    size = math.ceil(tokens / 8)
    return Rule(lambda b, h, i, j: (i // size == j // size) & (j <= i))


def first_keys(tokens: int, heads: int, put: Put) -> Rule:
    """The first four keys and a causal window, as in StreamingLLM."""
    window = math.ceil(tokens / 16)
    return Rule(lambda b, h, i, j: (j <= i) & ((j < 4) | (i - j < window)))


def dilated(tokens: int, heads: int, put: Put) -> Rule:
    """Every second key of a window on both sides."""
    reach = math.ceil(tokens / 16)
    return Rule(lambda b, h, i, j: (abs(i - j) <= reach) & ((i - j) % 2 == 0))


def neighbourhood(tokens: int, heads: int, put: Put, *, axes: int, reach: int) -> Rule:
    """The tokens fill a square or a cube, and each sees those within `reach` along every axis."""
    side = math.ceil(round(tokens ** (1 / axes), 6))
    strides = [side**axis for axis in range(1, axes)]

    def near(b: Array, h: Array, i: Array, j: Array) -> Array:
        visible = abs(i % side - j % side) <= reach
        for stride in strides:
            visible = visible & (abs(i // stride % side - j // stride % side) <= reach)
        return visible

    return Rule(near)


def tree(tokens: int, heads: int, put: Put) -> Rule:
    """Each token sees itself and its ancestors, in a tree of branching continuations.

    In depth-first order, the descendants of token `j` are the tokens after it, up to `end[j]`.
    """
    end = np.empty(tokens, np.int64)

    def branch(first: int, stop: int) -> None:
        fork = first + math.ceil((stop - first) / 8)  # an eighth is shared by three branches
        end[first:fork] = stop
        starts = np.linspace(fork, stop, 4).astype(int)
        for child in np.flatnonzero(np.diff(starts)):
            branch(starts[child], starts[child + 1])

    branch(0, tokens)
    ends = put(end)
    return Rule(lambda b, h, i, j: (j <= i) & (i < _at(ends, j)))


def block_diffusion(tokens: int, heads: int, put: Put) -> Rule:
    """A noisy copy of a text, followed by the clean copy, in blocks of 16 tokens.

    Each token sees its own block in its own copy, and the earlier blocks of the clean copy.
    """
    half = math.ceil(tokens / 2)

    def visible(b: Array, h: Array, i: Array, j: Array) -> Array:
        q_block, k_block = i % half // 16, j % half // 16
        own_block = (q_block == k_block) & (i // half == j // half)
        return own_block | ((j >= half) & (k_block < q_block))

    return Rule(visible)


def t5(tokens: int, heads: int, put: Put) -> Rule:
    """A learned bias for each head and bucket of distances. The buckets widen with the distance."""
    distance = np.arange(-128, 129)
    logarithmic = 8 + np.log(np.maximum(abs(distance), 8) / 8) / math.log(128 / 8) * 8
    size = np.where(abs(distance) < 8, abs(distance), logarithmic.astype(np.int64).clip(0, 15))
    bucket, table = put(size + 16 * (distance > 0)), put(_normal(heads, 32))

    def biased(score: Array, b: Array, h: Array, i: Array, j: Array) -> Array:
        return score + _at(table, h, _at(bucket, (j - i).clip(-128, 128) + 128))

    return Rule(None, biased, {"table": table})


def relative_2d(tokens: int, heads: int, put: Put) -> Rule:
    """A learned bias for each head and offset between two pixels of a square image, as in Swin."""
    side = math.ceil(math.sqrt(tokens))
    table = put(_normal(heads, 2 * side - 1, 2 * side - 1))

    def biased(score: Array, b: Array, h: Array, i: Array, j: Array) -> Array:
        down, across = i // side - j // side, i % side - j % side
        return score + _at(table, h, down + (side - 1), across + (side - 1))

    return Rule(None, biased, {"table": table})


def two_biases(tokens: int, heads: int, put: Put) -> Rule:
    """One bias for each pair of tokens, and one for each head and key."""
    by_pair, by_key = put(_normal(tokens, tokens)), put(_normal(heads, tokens))

    def biased(score: Array, b: Array, h: Array, i: Array, j: Array) -> Array:
        return score + _at(by_pair, i, j) + _at(by_key, h, j)

    return Rule(None, biased, {"by_pair": by_pair, "by_key": by_key})


def edges(tokens: int, heads: int, put: Put) -> Rule:
    """The tokens are a graph's nodes. Each kind of edge has a learned bias, as in Graphormer."""
    kind = put(np.random.default_rng(0).integers(16, size=(tokens, tokens), dtype=np.int32))
    table = put(_normal(heads, 16))

    def biased(score: Array, b: Array, h: Array, i: Array, j: Array) -> Array:
        return score + _at(table, h, _at(kind, i, j))

    return Rule(None, biased, {"table": table})


def learned_scale(tokens: int, heads: int, put: Put) -> Rule:
    """Causal attention whose scores are multiplied by one learned number."""
    scale = put(np.array(0.7, np.float32))
    return Rule(lambda b, h, i, j: j <= i, lambda score, *_: score * scale, {"scale": scale})


NAMED_RULES: dict[str, Callable[[int, int, Put], Rule]] = {
    "documents": documents,
    "prefix-lm": prefix_lm,
    "chunks": chunks,
    "first-keys": first_keys,
    "dilated": dilated,
    "neighbourhood-2d": partial(neighbourhood, axes=2, reach=6),
    "neighbourhood-3d": partial(neighbourhood, axes=3, reach=2),
    "tree": tree,
    "block-diffusion": block_diffusion,
    "t5": t5,
    "relative-2d": relative_2d,
    "two-biases": two_biases,
    "edges": edges,
    "learned-scale": learned_scale,
}
