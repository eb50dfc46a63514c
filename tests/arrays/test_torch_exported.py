"""Programs that an earlier tilewise saved with `torch.export` still load, and mean the same."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import tilewise.arrays.torch  # noqa: F401 (what a process must import before it loads a program)
from tests.arrays.exported import programs
from tests.arrays.samples import spelled_out
from tilewise import reference

FOLDER = Path(programs.__file__).parent


def load(name):
    (path,) = FOLDER.glob(f"v*/{name}.pt2")
    return torch.export.load(path).module()


def expected(*inputs, **options):
    return tuple(map(torch.as_tensor, reference.dense(*inputs, **options)))


def test_dense_with_every_option():
    q, k, v, mask, bias, sinks, slopes, stops = inputs = programs.dense_inputs()
    scores = {"mask": mask, "bias": bias, "sinks": sinks, "alibi_slopes": slopes}
    ranges = {"q_range": (1, None), "k_range": (0, stops), "q_offset": 3}
    assert_close(load("dense")(*inputs), expected(q, k, v, **programs.DENSE, **scores, **ranges))


def test_dropout_keeps_its_pattern():
    inputs = programs.square_inputs()
    assert_close(load("dropout")(*inputs), expected(*inputs, **programs.DROPOUT)[0])


def test_the_drop_in():
    inputs = programs.square_inputs()
    assert_close(load("drop_in")(*inputs), expected(*inputs, causal=True)[0])


@pytest.mark.parametrize("extra", [0, 3])
def test_packed_sequences_of_dynamic_length(extra):
    q, k, v, *_ = inputs = programs.packed_inputs(extra)
    how = {"causal": True, "layout": "bshd"}
    parts = expected(q[:2], k[:4], v[:4], **how)[0], expected(q[2:], k[4:], v[4:], **how)[0]
    assert_close(load("packed")(*inputs), torch.cat(parts))


@pytest.mark.parametrize("name", ["paged", "paged_functional"])
def test_an_append_to_pages(name):
    q, k_cache, v_cache, k_new, v_new, lengths, table = inputs = programs.paged_inputs()

    def tokens(cache, i, length):
        return torch.cat(cache[table[i]].unbind(), 1)[:, :length]

    sequences = [
        [torch.cat([tokens(x, i, n), new[i]], 1) for x, new in ((k_cache, k_new), (v_cache, v_new))]
        for i, n in enumerate(lengths)
    ]
    out = load(name)(*inputs)
    for i, (k, v) in enumerate(sequences):
        assert_close(out[i], expected(q[i], k, v, causal=True)[0])
        assert_close([tokens(x, i, lengths[i] + 2) for x in (k_cache, v_cache)], [k, v])


def test_a_quantised_cache():
    q, k_cache, v_cache, k_scale, v_scale = inputs = programs.quantised_inputs()
    k, v = (k_cache * k_scale[..., None])[:, :, :5], (v_cache * v_scale)[:, :, :5]
    assert_close(load("quantised")(*inputs), expected(q, k, v)[0].float())


def test_a_backward_pass():
    *inputs, d_out, d_lse = programs.gradients_inputs()

    def loss(q, k, v, sinks):
        out, lse = expected(q, k, v, sinks=sinks, causal=True)
        return (out * d_out).sum() + (lse * d_lse).sum()

    for i, gradient in enumerate(load("gradients")(*inputs, d_out, d_lse)):
        step = 1e-6 * torch.randn_like(gradient)
        up, down = (loss(*inputs[:i], inputs[i] + x, *inputs[i + 1 :]) for x in (step, -step))
        assert_close((gradient * step).sum(), (up - down) / 2, rtol=1e-5, atol=1e-12)


def test_rules_and_their_gradients():
    q, k, v, table, document = inputs = programs.rules_inputs()
    assert_close(load("rules")(*inputs), spelled_out(*inputs, return_max=True))
    table = table.clone().requires_grad_()
    gradients = torch.autograd.grad(spelled_out(q, k, v, table, document).sin().sum(), table)
    assert_close(load("rules_gradients")(*inputs), gradients)


def test_the_largest_score_of_an_append():
    inputs = programs.paged_inputs()
    copies = [x.clone() for x in inputs]
    assert_close((load("largest")(*inputs), inputs), (programs.largest(*copies), copies))
