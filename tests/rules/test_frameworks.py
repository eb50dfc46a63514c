"""Rules through `attention`, under each framework's compiler and transforms."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tilewise
from tilewise.reference import dense

_rng = np.random.default_rng(0)
X, TABLE = (_rng.standard_normal(shape, np.float32) for shape in ((2, 2, 12, 16), (2, 9)))
DOCUMENT = np.arange(40) // 5


def rules(table, document, width):
    """One pair of graphs serves this whole file, since each takes a while to compile."""

    def mask_mod(b, h, i, j):
        return (tilewise.lookup(document, i) == tilewise.lookup(document, j)) | (j < width)

    def score_mod(score, b, h, i, j):
        score += tilewise.lookup(table, h, 8 - abs(j - i) % 9)
        return score

    return {"mask_mod": mask_mod, "score_mod": score_mod}


def attend(x, table, document, width=2):
    return tilewise.attention(x, x, x, **rules(table, document, width))


def trained(function, length=12, width=2):
    x, table = (torch.tensor(x, requires_grad=True) for x in (X[:, :, :length], TABLE))
    out = function(x, table, torch.tensor(DOCUMENT), width)
    return out, *torch.autograd.grad(out.square().sum(), (x, table))


@pytest.mark.parametrize("put", [np.asarray, torch.tensor, jnp.asarray])
@pytest.mark.parametrize("put_captured", [None, np.asarray])
def test_each_framework_agrees_with_the_reference(put, put_captured):
    expected = dense(X, X, X, **rules(TABLE, DOCUMENT, 2))[0]
    out = attend(put(X), *map(put_captured or put, (TABLE, DOCUMENT)))
    np.testing.assert_allclose(out, expected, atol=1e-5)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_follows_changed_numbers_and_lengths(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for length, width in (12, 2), (9, 7), (11, 4):
        assert_close(trained(compiled, length, width), trained(attend, length, width))


def test_a_graph_break_inside_a_rule_changes_nothing():
    def broken(x, table, document, width):
        given = rules(table, document, width)

        def mask_mod(*indices):
            torch._dynamo.graph_break()
            return given["mask_mod"](*indices)

        return tilewise.attention(x, x, x, **given | {"mask_mod": mask_mod})

    torch.compiler.reset()
    assert_close(trained(torch.compile(broken, backend="eager")), trained(attend))


def test_a_compiled_call_names_the_line_of_a_bad_index():
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="eager")
    with pytest.raises(IndexError, match=r"lookup\(table, h"):
        compiled(torch.tensor(X), torch.tensor(TABLE[:1]), torch.tensor(DOCUMENT))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(reentrant):
    x, table = (torch.tensor(x, requires_grad=True) for x in (X, TABLE))
    out = checkpoint(attend, x, table, torch.tensor(DOCUMENT), use_reentrant=reentrant)
    out.square().sum().backward()
    assert_close((out, x.grad, table.grad), trained(attend))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_its_rules(strict):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.tensor(TABLE))

        def forward(self, x, document):
            return attend(x, self.table, document, x.shape[2] // 3)

    x, document, file = torch.tensor(X), torch.tensor(DOCUMENT), io.BytesIO()
    shapes = {2: torch.export.Dim("length", min=3, max=40)}, None
    program = torch.export.export(Model(), (x, document), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file)
    shorter = x[:, :, :7].contiguous()
    assert_close(torch.export.load(file).module()(shorter, document), Model()(shorter, document))


def test_jax_differentiates_and_maps_captured_arrays_under_jit():
    def loss(x, table, document):
        return jnp.square(attend(x, table, document)).sum()

    gradients = jax.jit(jax.vmap(jax.grad(loss, (0, 1)), (None, 0, None)))
    found = gradients(X, np.stack([0 * TABLE, TABLE]), DOCUMENT)
    for actual, expected in zip(found, trained(attend)[1:], strict=True):
        np.testing.assert_allclose(actual[1], expected, atol=1e-4)


def test_jax_reports_a_bad_index():
    with pytest.raises(Exception, match="reads outside an array"):
        jax.jit(attend)(X, TABLE[:1], DOCUMENT).block_until_ready()
