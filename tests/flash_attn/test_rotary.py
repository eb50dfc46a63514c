import pytest
import torch

from tests.flash_attn.formula import DEVICE, assert_near, draw, ints, rotate, tables
from tilewise.flash_attn.layers import rotary
from tilewise.flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb

both_pairings = pytest.mark.parametrize("interleaved", [False, True])


def rotate_each(sequences, cos, sin, starts, interleaved):
    return [
        rotate(x, cos, sin, range(start, start + len(x)), interleaved)
        for x, start in zip(sequences, starts, strict=True)
    ]


def assert_same_with_gradient(actual, expected, leaf):
    assert_near(actual, expected)
    upstream = draw(*actual.shape, seed=1)
    assert_near(*(torch.autograd.grad((y * upstream).sum(), leaf)[0] for y in (actual, expected)))


@both_pairings
@pytest.mark.parametrize("half", [2, 4])
@pytest.mark.parametrize("starts", [0, 3, [4, 0]])
@pytest.mark.parametrize("inplace", [False, True])
def test_each_token_turns_by_its_position(interleaved, half, starts, inplace):
    leaf, (cos, sin) = draw(2, 5, 3, 8).requires_grad_(), tables(9, half)
    offsets, starts = (ints(starts), starts) if starts == [4, 0] else (starts, [starts] * 2)
    x = leaf.clone()
    out = apply_rotary_emb(x, cos, sin, interleaved, inplace, offsets)
    assert out is x if inplace else x.equal(leaf)
    expected = torch.stack(rotate_each(leaf, cos, sin, starts, interleaved))
    assert_same_with_gradient(out, expected, leaf)


@both_pairings
def test_positions_restart_in_each_packed_sequence(interleaved):
    x, (cos, sin), starts = draw(20, 3, 8).requires_grad_(), tables(9, 3), [1, 7, 4, 9]
    out = apply_rotary_emb(x, cos, sin, interleaved, False, ints(starts), ints([0, 3, 3, 8, 8]), 5)
    expected = rotate_each(x[:8].split([3, 0, 5, 0]), cos, sin, starts, interleaved)
    assert_same_with_gradient(out, torch.cat([*expected, x[8:]]), x)


@pytest.mark.parametrize("source", ["leaf", "unbind"])
def test_in_place_takes_tensors_that_autograd_would_not_write_to(source):
    leaf, (cos, sin) = draw(2, 5, 3, 8).requires_grad_(), tables(5, 4)
    expected = torch.stack(rotate_each(leaf, cos, sin, [0, 0], False))
    x = leaf if source == "leaf" else torch.stack([leaf, leaf]).unbind()[0]
    assert_same_with_gradient(apply_rotary_emb(x, cos, sin, inplace=True), expected, leaf)
    assert_near(x, expected)


@pytest.mark.parametrize("source", ["leaf", "clone"])
def test_in_place_gives_trainable_tables_their_gradients(source):
    leaf, both = draw(2, 5, 3, 8).requires_grad_(), torch.stack(tables(5, 4)).requires_grad_()
    expected = apply_rotary_emb(leaf.detach().clone(), *both)
    x = leaf if source == "leaf" else leaf.clone()
    assert_same_with_gradient(apply_rotary_emb(x, *both, inplace=True), expected, both)


def test_half_precision_is_rounded_once():
    x, (cos, sin) = draw(2, 5, 3, 8).bfloat16(), (t.bfloat16() for t in tables(5, 4))
    expected = torch.stack(rotate_each(x, cos, sin, [0, 0], False)).float().bfloat16()
    assert apply_rotary_emb(x, cos, sin).equal(expected)
    assert rotary.apply_rotary_emb_torch(x, cos.expand(2, 5, 4), sin.expand(2, 5, 4)).equal(
        expected
    )


@both_pairings
@pytest.mark.parametrize("form", ["qkv", "grouped", "q and kv"])
@pytest.mark.parametrize("scale_base", [None, 16])
def test_the_module_turns_q_and_k_and_leaves_v(form, scale_base, interleaved):
    module = RotaryEmbedding(6, 100, interleaved, scale_base).to(DEVICE, torch.bfloat16)
    module(draw(1, 2, 3, 1, 8))  # so that its tables must grow
    positions, pairs = torch.arange(9.0, device=DEVICE)[:, None], torch.arange(3.0, device=DEVICE)
    angles = positions / 100 ** (pairs / 3)
    scale = ((2 * pairs + 2.4) / 8.4) ** ((positions - 4) / 16) if scale_base else 1
    sizes = [4, 1, 1] if form == "grouped" else [2, 2, 2]
    leaf = draw(2, 5, 6, 8).requires_grad_()
    q, k, v = leaf.split(sizes, 2)
    turned = [
        torch.stack(rotate_each(x, angles.cos() * s, angles.sin() * s, [4, 1], interleaved))
        for x, s in ((q, scale), (k, 1 / scale))
    ]

    x, offsets = leaf.clone(), ints([4, 1])
    if form == "q and kv":
        q, kv = module(x[:, :, :2], x[:, :, 2:].unflatten(2, (2, 2)), offsets, max_seqlen=9)
        out = torch.cat([q, kv.flatten(2, 3)], 2)
    elif form == "qkv":
        out = module(x.unflatten(2, (3, 2)), seqlen_offset=offsets).flatten(2, 3)
    else:
        out = module(x, seqlen_offset=offsets, num_heads_q=4)
    assert_same_with_gradient(out, torch.cat([*turned, v], 2), leaf)
    assert x.equal(out) and not module.state_dict()


def turned_by(module, inv_freq, stretch=1, dtype=torch.float32):
    """Asserts that `module` turns q and k by these frequencies."""
    x, starts = draw(2, 5, 3, 1, 8, dtype=dtype), [4, 1]
    angles = torch.arange(9.0, device=DEVICE)[:, None] / stretch * inv_freq.to(DEVICE)
    expected = torch.stack(rotate_each(x[:, :, :2, 0], angles.cos(), angles.sin(), starts, False))
    out = module(x.clone(), seqlen_offset=ints(starts))
    assert_near(out[:, :, :2, 0], expected, atol=3e-5 if dtype == torch.float32 else 2**-6)


USUAL, OTHER = 10000 ** -(torch.arange(4.0) / 4), torch.tensor([0.7, 0.31, 0.113, 0.0])


@pytest.mark.parametrize("how", ["override", "assign", "in place", "buffer", "parameter"])
def test_other_frequencies_are_used(how):
    class Scaled(RotaryEmbedding):
        def _compute_inv_freq(self, device=None):
            return OTHER.to(device)

    module = Scaled(8) if how == "override" else RotaryEmbedding(8)
    module(draw(1, 20, 3, 1, 8))
    if how == "assign":
        module.inv_freq = OTHER
    elif how == "in place":
        module.inv_freq.copy_(OTHER)
    elif how == "buffer":
        module.register_buffer("inv_freq", OTHER, persistent=False)
    elif how == "parameter":
        module.inv_freq = torch.nn.Parameter(OTHER)
    turned_by(module.to(DEVICE), OTHER)


def test_a_subclass_may_fill_the_tables_itself():
    class Interpolated(RotaryEmbedding):
        def _update_cos_sin_cache(self, seqlen, device=None, dtype=None):
            if seqlen > self._seq_len_cached:
                angles = torch.outer(torch.arange(seqlen, device=device) / 4, self.inv_freq)
                self._cos_cached, self._sin_cached = angles.cos(), angles.sin()

    turned_by(Interpolated(8), USUAL, stretch=4)


def test_the_tables_can_be_had_for_flash_attn_with_kvcache():
    module = RotaryEmbedding(8)
    with torch.inference_mode():
        module._update_cos_sin_cache(6, DEVICE, torch.float32)
    assert_near(module._sin_cached.cpu(), (torch.arange(6.0)[:, None] * USUAL).sin())
    leaf = draw(1, 5, 3, 1, 8).requires_grad_()
    assert_same_with_gradient(module(leaf.clone()), RotaryEmbedding(8)(leaf.clone()), leaf)
    turned_by(module, USUAL)  # for which they must grow


def test_the_frequencies_survive_the_meta_device_and_a_cast():
    with torch.device("meta"):
        module = RotaryEmbedding(8)
        assert module(torch.ones(1, 5, 3, 1, 8)).is_meta
    turned_by(module.to_empty(device=DEVICE).bfloat16(), USUAL)


def test_a_cast_does_not_round_frequencies_that_a_subclass_keeps_in_a_buffer():
    module = RotaryEmbedding(8)
    module.register_buffer("inv_freq", module.inv_freq, persistent=False)
    turned_by(module.to(DEVICE).bfloat16(), USUAL)


def test_xpos_keeps_its_centre_while_decoding():
    x, module = draw(1, 6, 3, 1, 8), RotaryEmbedding(8, scale_base=4)
    whole = module(x.clone(), max_seqlen=12)
    assert_near(module(x[:, 5:].clone(), seqlen_offset=5), whole[:, 5:])


def chunks(x, cos, sin):
    q, k, v = x.chunk(3, -1)
    turned = [apply_rotary_emb(y, cos, sin, inplace=True) for y in (q, k)]
    return turned[0] * turned[1] * v, x.detach().clone()


def whole(x, cos, sin):
    apply_rotary_emb(x, cos, sin, inplace=True)
    return x.sin(), x.detach().clone()


def returned(x, cos, sin):
    return apply_rotary_emb(x, cos, sin, inplace=True).sin(), x.detach().clone()


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (chunks, torch.clone),
        (chunks, lambda leaf: leaf),
        (lambda x, *tables: chunks(2 * x, *tables), torch.clone),
        (whole, torch.clone),
        (returned, lambda leaf: leaf),
        (returned, lambda leaf: leaf.clone().chunk(2, -1)[1]),
    ],
)
def test_in_place_compiles_to_the_eager_result(function, make):
    results = []
    torch.compiler.reset()
    for run in (function, torch.compile(function, backend="aot_eager", fullgraph=True)):
        leaf = draw(2, 5, 3, 24).requires_grad_()
        x = make(leaf)
        out, inside = run(x, *tables(5, 4))
        results.append([out, inside, x.detach(), *torch.autograd.grad(out.sum(), leaf)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("message", "given"),
    [
        ("from 1 to 5", {"seqlen_offsets": 1}),
        ("from -1 to 4", {"seqlen_offsets": torch.tensor([-1, 0])}),
        ("seqlen_offsets", {"seqlen_offsets": torch.tensor([0, 0, 0])}),
        ("seqlen_offsets", {"seqlen_offsets": 0.5}),
        ("x must be", {"cu_seqlens": torch.tensor([0, 2])}),
        ("one shape", {"sin": torch.ones(5, 1)}),
        ("4 columns at most", {"cos": torch.ones(5, 8), "sin": torch.ones(5, 8)}),
        ("positions, R / 2", {"cos": torch.ones(2, 5, 4)}),
    ],
)
def test_bad_arguments_are_named(message, given):
    good = {"x": torch.ones(2, 5, 3, 8), "cos": torch.ones(5, 4), "sin": torch.ones(5, 4)}
    with pytest.raises(ValueError, match=message):
        apply_rotary_emb(**good | given, inplace=True)
    assert (good["x"] == 1).all()
