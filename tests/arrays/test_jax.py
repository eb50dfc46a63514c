"""JAX arrays, against the same call on torch tensors."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.test_util import check_grads

import tilewise
from tests.arrays.samples import D, everything, learned, qkv, randn, with_gradients
from tests.behaviour.backend import as_numpy

BOTH_WAYS = pytest.mark.parametrize("stage", [lambda f: f, jax.jit], ids=["eager", "jit"])


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


def to_jax(tensors):
    return [jnp.asarray(as_numpy(x)) for x in tensors]


def assert_same(ours, theirs, tolerance=1e-12):
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        y = as_numpy(y) if torch.is_tensor(y) else y
        assert isinstance(x, jax.Array)
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance)


def differentiated(function, count):
    """Like `with_gradients`, for the first `count` inputs."""

    def with_loss(*inputs):
        results = function(*inputs)
        return sum(jnp.sin(x).sum() for x in jax.tree.leaves(results)), results

    return lambda *inputs: jax.grad(with_loss, tuple(range(count)), has_aux=True)(*inputs)[::-1]


def looped(function, in_axes, inputs):
    examples = [
        function(*(x if a is None else x.take(i, a) for x, a in zip(inputs, in_axes, strict=True)))
        for i in range(3)
    ]
    return jax.tree.map(lambda *parts: jnp.stack(parts), *examples)


@BOTH_WAYS
def test_results_and_all_gradients_equal_torch_s(x64, stage):
    inputs = [*qkv(2, grad=True), *learned(grad=True)]
    expected = with_gradients(everything, *inputs)
    assert_same(stage(everything)(*to_jax(inputs)), expected[0])
    assert_same(stage(differentiated(everything, 6))(*to_jax(inputs)), expected)


@BOTH_WAYS
def test_bfloat16_with_shared_keys_has_torch_s_bits(stage):
    how = {"dtype": torch.bfloat16, "grad": True}
    q, (_, k, v), d_out = qkv(2, **how)[0], qkv(**how), randn(2, 2, 5, D, **how)
    out = tilewise.attention(q, k, v)

    def both_passes(d_out, *inputs):
        out, pull_back = jax.vjp(tilewise.attention, *inputs)
        return out, pull_back(d_out)

    expected = out, torch.autograd.grad(out, (q, k, v), d_out)
    assert_same(stage(both_passes)(*to_jax([d_out, q, k, v])), expected, 0)


def test_the_gradient_of_the_lse_alone_matches_finite_differences(x64):
    def lse(q, k, v):
        return tilewise.attention(*map(jnp.asarray, (q, k, v)), return_lse=True, lse_base=2)[1]

    check_grads(lse, to_jax(qkv()), order=1, modes=["rev"])


@pytest.mark.parametrize(
    "in_axes", [(0,) * 6, (None, 2, 0, None, None, None), (None, None, None, 1, 0, None)], ids=str
)
def test_vmap_inside_and_outside_grad_equals_a_loop(x64, in_axes):
    inputs = to_jax(
        x if a is None else randn(*x.shape[:a], 3, *x.shape[a:])
        for x, a in zip([*qkv(2), *learned()], in_axes, strict=True)
    )
    each = differentiated(everything, 6)
    assert_same(jax.jit(jax.vmap(each, in_axes))(*inputs), looped(each, in_axes, inputs))
    expected = differentiated(lambda *x: looped(everything, in_axes, x), 6)(*inputs)
    assert_same(jax.jit(differentiated(jax.vmap(everything, in_axes), 6))(*inputs), expected)


def test_nested_vmap_of_matrices_with_traced_and_host_indices(x64):
    def one(q, k, stop):
        return tilewise.attention(q, k, k, k_range=(np.array(1), stop), q_offset=2, causal=True)

    (q, k), stops = to_jax([randn(3, 5, D), randn(2, 7, D)]), jnp.array([7, 3])
    nested = jax.vmap(jax.vmap(one, (None, 0, 0)), (0, None, None))
    expected = jnp.array([[one(x, k[j], stops[j]) for j in range(2)] for x in q])
    assert_same(nested(q, k, stops), expected)


def test_jacrev_equals_torch_s_jacobian(x64):
    inputs = qkv()
    expected = torch.func.jacrev(tilewise.attention, argnums=(0, 1, 2))(*inputs)
    assert_same(jax.jacrev(tilewise.attention, (0, 1, 2))(*to_jax(inputs)), expected)


def test_each_example_may_have_its_own_packing(x64):
    each = differentiated(lambda q, offsets: tilewise.varlen_attention(q, q, q, offsets), 1)
    inputs = *to_jax([randn(3, 6, 2, D)]), jnp.array([[0, 1, 6], [0, 6, 6], [0, 2, 4]])
    assert_same(jax.jit(jax.vmap(each))(*inputs), looped(each, (0, 0), inputs))


def test_layers_in_a_scan_with_rematerialisation(x64):
    def layer(x, key):
        return x + tilewise.attention(x, x, x, dropout=0.3, seed=key), None

    keys, (x,) = jax.random.split(jax.random.key(0)), to_jax([randn(2, 5, D)])
    scanned = differentiated(lambda x: jax.lax.scan(jax.checkpoint(layer), x, keys)[0], 1)
    unrolled = differentiated(lambda x: layer(layer(x, keys[0])[0], keys[1])[0], 1)
    assert_same(scanned(x), unrolled(x))


@pytest.mark.parametrize("seed", [7, -7, 2**40 + 1])
def test_an_int_seed_gives_torch_s_pattern(seed):
    dropped, inputs = functools.partial(tilewise.attention, dropout=0.3), qkv(dtype=torch.float32)
    assert_same(dropped(*to_jax(inputs), seed=seed), dropped(*inputs, seed=seed), 0)
    with jax.enable_x64(seed > 2**31):
        assert_same(jax.jit(dropped)(*to_jax(inputs), seed=seed), dropped(*inputs, seed=seed), 0)


def test_a_key_of_either_style_fixes_the_pattern():
    inputs = to_jax(qkv(dtype=torch.float32))

    def dropped(key):
        return tilewise.attention(*inputs, dropout=0.3, seed=key)

    assert_same(dropped(jax.random.key(1)), dropped(jax.random.PRNGKey(1)), 0)
    assert_same(dropped(jax.random.key(1)), dropped(jax.device_get(jax.random.PRNGKey(1))), 0)
    keys = jax.random.split(jax.random.key(1), 3)
    outs = jax.vmap(dropped)(keys)
    assert_same(outs, looped(dropped, (0,), [keys]), 0)
    assert not jnp.array_equal(outs[0], outs[1])
    with pytest.raises(ValueError, match="dropout needs seed"):
        dropped(None)
    with pytest.raises(TypeError, match="one PRNG key"):
        dropped(keys)


@BOTH_WAYS
def test_a_cache_is_read_but_neither_appended_to_nor_differentiated(x64, stage):
    inputs = *qkv(2), torch.tensor([5, 7])
    q, k, v, lengths = to_jax(inputs)
    cached = stage(tilewise.cached_attention)
    assert_same(cached(q, k, v, lengths), tilewise.cached_attention(*inputs))
    with pytest.raises(ValueError, match="cannot be written in place"):
        cached(q, k, v, 0, k_new=k, v_new=v)
    with pytest.raises(ValueError, match="no gradient"):
        differentiated(cached, 1)(q, k, v, lengths)


def test_wrong_contents_raise_at_once_or_when_the_program_runs():
    q, offsets = jnp.ones((6, D)), jnp.array([0, 5, 3])
    with pytest.raises(ValueError, match="must not decrease"):
        tilewise.varlen_attention(q, q, q, offsets)
    with pytest.raises(jax.errors.JaxRuntimeError, match="must not decrease"):
        jax.jit(tilewise.varlen_attention)(q, q, q, offsets).block_until_ready()
    with pytest.raises(ValueError, match="same head size"):
        jax.jit(tilewise.attention)(q, q[:, :3], q)


@BOTH_WAYS
@pytest.mark.parametrize(("queries", "keys"), [(0, 7), (5, 0)])
def test_empty_arrays_give_zeros(x64, stage, queries, keys):
    inputs = qkv(queries=queries, keys=keys, grad=True)
    expected = with_gradients(tilewise.attention, *inputs)
    assert_same(stage(differentiated(tilewise.attention, 3))(*to_jax(inputs)), expected)


def test_derivatives_in_both_modes_match_finite_differences(x64):
    inputs = to_jax([*qkv(queries=2, keys=3), *learned(2, 3)])
    check_grads(jax.jit(everything), inputs, order=1)
    check_grads(jax.jit(lambda q: tilewise.attention(q, q, q)), inputs[:1], order=3, eps=1e-5)


def test_tangents_and_second_derivatives_equal_torch_s_and_take_the_kernels_alone(x64, caplog):
    def derivatives(func, sin, *inputs):
        def loss(*inputs):
            return sum(sin(x).sum() for x in everything(*inputs))

        def slope(*primals):
            return func.jvp(loss, primals, inputs)[1]

        every = tuple(range(len(inputs)))
        gradient = func.grad(loss, every)
        penalty = func.grad(lambda *x: sum((y * y).sum() for y in gradient(*x)), every)
        hessian_times = func.vmap(lambda *t: func.jvp(gradient, inputs, t)[1])
        directions = (x[None][np.array([0, 0])] for x in inputs)
        return hessian_times(*directions), penalty(*inputs), func.grad(slope, every)(*inputs)

    inputs = [*qkv(queries=2, keys=3), *learned(2, 3)]
    with caplog.at_level("DEBUG", "tilewise"):
        ours = jax.jit(functools.partial(derivatives, jax, jnp.sin))(*to_jax(inputs))
        assert_same(ours, derivatives(torch.func, torch.sin, *inputs), 1e-11)
    assert "composite" not in caplog.text


def test_a_third_derivative_equals_torch_s(x64):
    q, k, v = qkv(queries=1)
    hessian = torch.func.hessian(lambda q: tilewise.attention(q, k, v).sin().sum())
    expected = torch.func.jacrev(hessian)(q)
    q, k, v = to_jax([q, k, v])
    hessian = jax.hessian(lambda q: jnp.sin(tilewise.attention(q, k, v)).sum())
    assert_same(jax.jit(jax.jacrev(hessian))(q), expected)


def test_a_gradient_takes_the_kernels_alone(x64, caplog):
    with caplog.at_level("DEBUG", "tilewise"):
        jax.jit(jax.vmap(differentiated(tilewise.attention, 3)))(*to_jax(qkv(3)))
    assert "composite" not in caplog.text


def test_the_composite_back_end_has_the_kernels_dropout_pattern(x64):
    options = {"dropout": 0.4, "seed": jax.random.key(3), "causal": True, "k_range": (0, 2**70)}
    inputs, attend = to_jax(qkv(2)), functools.partial(tilewise.attention, **options)
    assert_same(jax.jit(functools.partial(attend, backend="composite"))(*inputs), attend(*inputs))


def test_a_nan_stays_out_of_the_composite_derivatives_of_other_traced_sequences():
    @jax.jit
    def second_sequence(arrays, offsets):
        def gradients(inputs):
            how = {"cu_seqlens_q": offsets, "backend": "composite"}
            pull_back = jax.vjp(functools.partial(tilewise.varlen_attention, **how), *inputs)[1]
            return jnp.stack(pull_back(arrays[3]))

        return jnp.stack(jax.jvp(gradients, (arrays[:3],), (arrays[4:],)))[:, :, 4:]

    # q, k and v, the gradient of out, and a tangent for each input
    (arrays,), offsets = to_jax([randn(7, 9, 1, D).float()]), jnp.array([0, 4, 9])
    for spoiled in range(7):
        with_nan = arrays.at[spoiled, 1].set(jnp.nan)
        assert_same(second_sequence(with_nan, offsets), second_sequence(arrays, offsets), 0)


def test_an_exported_function_has_dynamic_sizes_and_no_callback():
    def attend(x):
        return tilewise.attention(x, x, x, causal=True, window=3, sinks=0.5)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, 2, n, {D}"), jnp.float32)
    exported = jax.export.export(jax.jit(attend))(spec)
    (x,) = to_jax([randn(3, 2, 6, D).float()])
    assert set(re.findall(r"custom_call @(\w+)", exported.mlir_module())) == {"shape_assertion"}
    assert_same(exported.call(x), attend(x), tolerance=1e-5)


def test_indices_and_rules_may_use_the_dynamic_sizes_of_an_export():
    def attend(x, shift):
        n, rows = x.shape[2], x[0].swapaxes(0, 1)

        def rule(score, b, h, q_idx, kv_idx):
            return score * x[0, h, -1, 1] + x[b, h, kv_idx - shift, 0] + kv_idx / n

        out = tilewise.attention(x, x, x, q_offset=n - 4, k_range=(0, n - 1), score_mod=rule)
        return out, tilewise.varlen_attention(rows, rows, rows, [0, 1, n])

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, 2, n, {D}"), jnp.float32)
    exported = jax.export.export(jax.jit(attend))(spec, 0)
    (x,) = to_jax([randn(3, 2, 6, D).float()])
    assert_same(exported.call(x, 6), attend(x, 6), tolerance=1e-5)
    assert jnp.isnan(exported.call(x, 7)[0]).all()  # a negative index wraps only once


def test_shard_map_sums_the_gradient_of_a_shared_input(x64):
    mesh, split = jax.sharding.Mesh(jax.devices("cpu")[:1], "batch"), jax.P("batch")
    specs = {"in_specs": (split, jax.P(), jax.P()), "out_specs": split}
    mapped = jax.shard_map(tilewise.attention, mesh=mesh, **specs)
    inputs = qkv(2, grad=True)[0], *qkv(grad=True)[1:]
    expected = with_gradients(tilewise.attention, *inputs)
    assert_same(jax.jit(differentiated(mapped, 3))(*to_jax(inputs)), expected)


def test_vmap_without_jit_compiles_once_for_equal_calls_only(x64, caplog):
    def mapped(stop):
        return jax.vmap(functools.partial(tilewise.attention, k_range=(0, [stop])))(*to_jax(inputs))

    inputs = qkv(3, 1)
    mapped(4)
    with jax.log_compiles():
        mapped(4)
    assert "Compiling" not in caplog.text
    assert_same(mapped(2), tilewise.attention(*inputs, k_range=(0, 2)))


def test_an_array_on_a_gpu_goes_to_the_composite_back_end(monkeypatch, caplog):
    q = jnp.ones((4, D))
    monkeypatch.setattr(type(q), "devices", lambda _: [types.SimpleNamespace(platform="gpu")])
    with caplog.at_level("DEBUG", "tilewise"):
        out = tilewise.attention(q, q, q)
    monkeypatch.undo()
    assert "composite" in caplog.text
    assert_same(out, q, tolerance=1e-6)


def test_a_float64_bias_that_is_finite_hides_no_key_without_x64():
    with jax.enable_x64(False):
        q, v = jnp.zeros((3, 8)), jnp.array([[1.0], [3.0], [8.0]])
        lowest = np.finfo(np.float64).min
        out = tilewise.attention(q, q, v, bias=np.array([lowest, lowest, -np.inf]))
    assert out.tolist() == [[2.0]] * 3
