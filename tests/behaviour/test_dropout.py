import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.behaviour.draw import normal
from tilewise.reference import dense

KEYS = 64


def kept(backend, shape, rate=0.5, **options):
    """The keep bits `(*shape, KEYS)`: with equal scores and v the identity, out is the weights."""
    q = backend.tensor(torch.zeros(*shape, KEYS))
    v = backend.tensor(torch.eye(KEYS)).expand(*shape[:-2], 1, KEYS, KEYS)
    out = backend.attention(q, v, v, dropout=rate, **options).cpu()
    assert_close(out, (out != 0) / (KEYS * (1 - rate)))
    return (out != 0).numpy()


def shape_for(backend):
    return (2, 2, 64) if backend.interpreted else (4, 4, 512)


def assert_share(bits, expected):
    """Within five standard deviations of a binomial's mean."""
    assert abs(bits.mean() - expected) < 5 * np.sqrt(expected * (1 - expected) / bits.size)


@pytest.mark.parametrize("rate", [0.003, 0.1, 0.5, 0.9])
def test_weights_are_dropped_at_the_rate(backend, rate):
    assert_share(kept(backend, shape_for(backend), rate, seed=1), 1 - rate)


def test_bits_are_independent_across_sequences_heads_queries_and_keys(backend):
    bits = kept(backend, shape_for(backend), seed=2)
    for axis, length in enumerate(bits.shape):
        along = np.moveaxis(bits, axis, 0)
        for lag in (lag for lag in (1, 2, 3, 16, 32) if lag < length):
            assert_share(along[lag:] == along[:-lag], 0.5)
    assert_share(bits[..., 1:, 1:] == bits[..., :-1, :-1], 0.5)
    assert_share(bits[0, 1] == bits[1, 0], 0.5)
    # A generator that only XORs a query's bits with a key's would make this parity constant.
    corners = bits[..., ::2, ::2] ^ bits[..., 1::2, ::2] ^ bits[..., ::2, 1::2]
    assert_share(corners ^ bits[..., 1::2, 1::2], 0.5)


@pytest.mark.parametrize("other", [1, 2**32, 2**62])
def test_bits_are_independent_across_seeds(backend, other):
    first, second = (kept(backend, (1, 2, 64), seed=seed) for seed in (0, other))
    assert_share(first == second, 0.5)
    assert_share(first[:, 1] == second[:, 0], 0.5)


def test_a_broadcast_pattern_is_that_of_the_first_sequence_and_head(backend):
    q, v = np.zeros((2, 3, 9, KEYS)), np.eye(KEYS)[None]
    bits = kept(backend, q.shape[:-1], seed=3, broadcast_dropout=True)
    assert (bits == kept(backend, q.shape[:-1], seed=3)[0, 0]).all()
    assert (bits == (dense(q, v, v, dropout=0.5, seed=3, broadcast_dropout=True)[0] != 0)).all()


def test_a_broadcast_pattern_holds_for_gradients_packs_and_compiled_calls(backend):
    """Equal sequences with equal heads then have equal results."""
    options = {"dropout": 0.5, "seed": 1, "broadcast_dropout": True}
    rows = backend.tensor(torch.randn(9, 1, KEYS))
    x = rows.repeat(2, 3, 1).requires_grad_()
    compiled = torch.compile(backend.varlen_attention, backend="aot_eager", fullgraph=True)
    for function in [backend.varlen_attention] + [compiled] * (backend.name == "cpu"):
        out = function(x, x, x, [0, 9, 18], **options)
        for result in out, *torch.autograd.grad(out.square().sum(), x):
            assert_close(result, result[:9, :1].repeat(2, 3, 1))


def test_the_pattern_is_the_oracles_for_any_leading_axes(backend):
    q, v = np.zeros((2, 2, 2, 5, KEYS)), np.eye(KEYS)[None]
    options = {"seed": 3, "q_offset": -2, "k_offset": -40}
    exact, _ = dense(q, v, v, dropout=0.5, **options)
    assert (kept(backend, q.shape[:-1], **options) == (exact != 0)).all()


def test_the_pattern_follows_positions_and_not_the_shape_of_the_call(backend):
    whole = kept(backend, (1, 2, 70), seed=4, q_offset=0)
    assert (kept(backend, (1, 2, 3), seed=4, q_offset=65) == whole[:, :, 65:68]).all()
    shifted = kept(backend, (1, 2, 70), seed=4, q_offset=0, k_offset=7)
    assert (shifted[..., :-7] == whole[..., 7:]).all()


def test_without_a_seed_calls_differ_and_follow_torchs_generator(backend):
    torch.manual_seed(0)
    first, second = (kept(backend, (1, 1, 64)) for _ in range(2))
    assert_share(first == second, 0.5)
    torch.manual_seed(0)
    assert (kept(backend, (1, 1, 64)) == first).all()


def test_activation_checkpointing_replays_the_pattern(backend):
    x = backend.tensor(normal(np.random.default_rng(0), 1, 1, 20, KEYS)).requires_grad_()

    def loss(x):
        return backend.attention(x, x, x, dropout=0.5).square().sum()

    torch.manual_seed(0)
    expected = torch.autograd.grad(loss(x), x)
    torch.manual_seed(0)
    replayed = torch.autograd.grad(checkpoint(loss, x, use_reentrant=False), x)
    assert_close(replayed, expected, rtol=0, atol=0)
