import inspect

import pytest
import torch

from tests.flash_attn.formula import (
    DEVICE,
    SIZE,
    assert_near,
    attend_each,
    draw,
    ints,
    rotate,
    tables,
)
from tilewise import flash_attn
from tilewise.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

B, H = 3, 4
TAIL = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "func": f"q, k, v, {TAIL}",
    "kvpacked_func": f"q, kv, {TAIL}",
    "qkvpacked_func": f"qkv, {TAIL}",
    "varlen_func": f"q, k, v, {LENGTHS}, {TAIL}, block_table=None",
    "varlen_kvpacked_func": f"q, kv, {LENGTHS}, {TAIL}",
    "varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {TAIL}",
    "with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
        "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, "
        "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
        "rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False"
    ),
}
TRAINING = list(SIGNATURES)[:6]
OPTIONS = {
    "plain": {},
    "scale": {"softmax_scale": 0.6},
    "causal": {"causal": True},
    "window": {"window_size": (3, 1)},
    "left": {"window_size": (2, -1)},
    "right": {"window_size": [-7, 0]},
    "causal window": {"causal": True, "window_size": (0, 5)},
    "negative softcap": {"softcap": -1.0},
    "softcap, slopes by head": {"softcap": 1.5, "alibi_slopes": draw(H).abs()},
    "causal, slopes by sequence": {"softcap": 3, "alibi_slopes": draw(B, H).abs(), "causal": True},
}
every_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def offsets(lengths):
    return ints([0, *lengths]).cumsum(0, dtype=torch.int32)


def call(name, q, k, v, q_lengths, k_lengths, **options):
    """Any of the six on packed rows."""
    varlen, lengths = "varlen" in name, [offsets(q_lengths), offsets(k_lengths)]
    lengths += [max(q_lengths), max(k_lengths)]
    if not varlen:
        q, k, v = (x.unflatten(0, (B, -1)) for x in (q, k, v))
    arrays = [q, torch.stack([k, v], -3)] if "kvpacked" in name else [q, k, v]
    if "qkvpacked" in name:
        arrays, lengths = [torch.stack([q, k, v], -3)], lengths[::2]
    return getattr(flash_attn, f"flash_attn_{name}")(*arrays, *lengths * varlen, **options)


def problem(name):
    """((q, k, v), q_lengths, k_lengths). More queries than keys leave causal rows empty."""
    q_lengths, k_lengths = ([9, 0, 14], [4, 3, 21]) if "varlen" in name else ([13] * B, [10] * B)
    k_lengths, kv_heads = (q_lengths, H) if "qkv" in name else (k_lengths, 2)
    k, v = draw(2, sum(k_lengths), kv_heads, SIZE)
    arrays = [x.requires_grad_() for x in (draw(sum(q_lengths), H, SIZE), k, v)]
    return arrays, q_lengths, k_lengths


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signatures_are_those_of_flash_attn(name):
    function = getattr(flash_attn.flash_attn_interface, f"flash_attn_{name}")
    parameters = inspect.signature(function).parameters.values()
    assert all(p.kind == p.POSITIONAL_OR_KEYWORD for p in parameters)
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURES[name]


@every_option
@pytest.mark.parametrize("name", TRAINING)
def test_results_and_gradients_follow_the_formula(name, options):
    (q, k, v), q_lengths, k_lengths = problem(name)
    out, lse, third = call(name, q, k, v, q_lengths, k_lengths, return_attn_probs=True, **options)
    outs, lses = attend_each(q.split(q_lengths), k.split(k_lengths), v.split(k_lengths), **options)
    expected = torch.cat(outs) if "varlen" in name else torch.stack(outs)
    assert_near(out, expected)
    assert_near(lse, torch.cat(lses, 1) if "varlen" in name else torch.stack(lses))
    assert (lse.dtype, third.shape) == (torch.float32, (0,))
    assert out.is_contiguous() and lse.is_contiguous()
    assert_near(call(name, q, k, v, q_lengths, k_lengths, deterministic=True, **options), expected)
    upstream = draw(*out.shape)
    gradients = (torch.autograd.grad((x * upstream).sum(), (q, k, v)) for x in (out, expected))
    for pair in zip(*gradients, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("name", TRAINING)
def test_dropout_zeroes_weights_at_its_rate_and_follows_the_seed(name):
    q, k = draw(2, B * SIZE, H, SIZE)
    v = torch.eye(SIZE).to(q).repeat(B, 1)[:, None].expand_as(k)  # so that out holds the weights
    lengths, results = [SIZE] * B, []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results += [call(name, q, k, v, lengths, lengths, dropout_p=0.25, return_attn_probs=True)]
    (out, lse, third), (same, *_), (other, *_) = results
    weights, lses = attend_each(*(x.split(lengths) for x in (q, k, v)))
    assert_near(out, torch.cat(weights).view(out.shape) / 0.75 * (out != 0))
    assert_near(lse, torch.cat(lses, 1) if "varlen" in name else torch.stack(lses))
    assert abs((out == 0).float().mean() - 0.25) < 0.04
    assert third is None and out.equal(same) and not out.equal(other)


def test_half_precision_keeps_its_dtype_and_a_float32_lse():
    q, k, v = draw(3, B, 20, H, SIZE, dtype=torch.bfloat16)
    out, lse, _ = flash_attn_func(q, k, v, 0.0, None, True, (-1, -1), 0.0, None, False, True)
    outs, lses = attend_each(q, k, v, causal=True)
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert_near(out, torch.stack(outs), atol=2**-6)
    assert_near(lse, torch.stack(lses), atol=2**-8)


def test_a_nan_stays_in_the_lse():
    q, k, v = draw(3, 1, 2, H, SIZE)
    q[0, 1] = torch.nan
    lse = flash_attn_func(q, k, v, return_attn_probs=True)[1]
    assert lse[0].isnan().tolist() == [[False, True]] * H


def test_a_training_step_compiles_without_a_break():
    qkv = draw(B, 9, 3, H, SIZE).requires_grad_()

    def loss(qkv):
        return flash_attn.flash_attn_qkvpacked_func(qkv, window_size=(3, -1)).square().sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_near(*(torch.autograd.grad(f(qkv), qkv)[0] for f in (compiled, loss)))


def paged(rows):
    """`(B, 24, H, D)` as shuffled pages of 4, with their table."""
    table = torch.randperm(B * 6, generator=torch.Generator().manual_seed(0)).to(rows.device)
    return rows.flatten(0, 1).unflatten(0, (-1, 4))[table.argsort()], table.view(B, 6).int()


@every_option
def test_varlen_reads_a_paged_cache(options):
    q_lengths, k_lengths = [6, 1, 3], [2, 24, 13]
    q, (k, v) = draw(10, H, SIZE), draw(2, B, 24, 2, SIZE)
    (k_pages, table), (v_pages, _) = paged(k), paged(v)
    arguments = q, k_pages, v_pages, offsets(q_lengths), offsets(k_lengths), 6, 24
    out, lse, _ = flash_attn_varlen_func(
        *arguments, block_table=table, return_attn_probs=True, **options
    )
    ks, vs = ([row[:n] for row, n in zip(x, k_lengths, strict=True)] for x in (k, v))
    outs, lses = attend_each(q.split(q_lengths), ks, vs, **options)
    assert_near(out, torch.cat(outs))
    assert_near(lse, torch.cat(lses, 1))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_paged_cache_takes_tensors_that_require_a_gradient_until_the_backward_pass(compiled):
    q, (k, v) = draw(B, H, SIZE).requires_grad_(), draw(2, B, 24, 2, SIZE)
    (k_pages, table), (v_pages, _) = paged(k), paged(v)

    def attend(q):
        rest = k_pages, v_pages, offsets([1] * B), offsets([24] * B), 1, 24
        return flash_attn_varlen_func(q, *rest, block_table=table, return_attn_probs=True)

    run = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    out, lse, _ = run(q)
    assert_near(out, torch.cat(next(attend_each(q[:, None], k, v))))
    assert lse.requires_grad
    with pytest.raises(NotImplementedError, match="no gradient"):
        out.sum().backward()


@pytest.mark.parametrize("name", TRAINING)
def test_a_tensor_may_stand_for_a_number(name):
    (q, k, v), *lengths = problem(name)
    numbers = {"softmax_scale": 0.5, "softcap": 2.0, "dropout_p": 0.0}
    tensors = {name: torch.tensor([number]) for name, number in numbers.items()}
    expected = call(name, q, k, v, *lengths, window_size=(3, -1), **numbers)
    assert call(name, q, k, v, *lengths, window_size=ints([3, -1]), **tensors).equal(expected)


def test_a_tensor_for_softmax_scale_stays_in_the_graph():
    q, k, v = draw(3, 1, 7, H, SIZE)
    compiled = torch.compile(flash_attn_func, backend="eager", fullgraph=True)
    for scale in torch.tensor([0.6, 0.1], device=DEVICE):
        expected = next(attend_each(q, k, v, softmax_scale=scale.requires_grad_()))[0]
        assert_near(compiled(q, k, v, softmax_scale=scale.detach())[0], expected)
        assert_near(flash_attn_with_kvcache(q, k, v, softmax_scale=scale)[0], expected)
        out = flash_attn_func(q, k, v, softmax_scale=scale)
        assert_near(*(torch.autograd.grad(x.sum(), scale)[0] for x in (out, expected)), atol=1e-3)


@every_option
@pytest.mark.parametrize("storage", ["rows", "spare rows", "indexed", "paged"])
def test_the_cache_is_appended_to_in_place_and_attended(storage, options):
    cases = [(0, 3, None, False), (1, 1, None, True), (3, 3, True, False), (2, 4, False, True)]
    for appended, queries, interleaved, padded in cases:
        rows = [4, 0, 2] if storage == "indexed" else [0, 1, 2]
        lengths, pads = [7, 0, 20], [2, 0, 9] if padded else [0] * B
        caches = draw(2, B if storage in ("rows", "paged") else 5, 24, 2, SIZE)
        for row, pad, length in zip(rows, pads, lengths, strict=True):
            caches[:, row, :pad] = caches[:, row, length:] = torch.nan
        q, (k, v) = draw(B, queries, H, SIZE), draw(2, B, appended, 2, SIZE)
        cos, sin = tables(24, 4)

        expected, qs, seen = caches.double(), [], []
        moving = options.get("causal") or "window_size" in options
        for i, (row, pad, length) in enumerate(zip(rows, pads, lengths, strict=True)):
            q_i, k_i, end = q[i], k[i], length + appended
            if interleaved is not None:
                positions = range(length, length + queries) if moving else [length] * queries
                q_i = rotate(q_i, cos, sin, positions, interleaved)
                k_i = rotate(k_i, cos, sin, range(length, end), interleaved)
            expected[0, row, length:end], expected[1, row, length:end] = k_i, v[i]
            qs.append(q_i), seen.append(expected[:, row, pad:end])
        outs, lses = attend_each(qs, *zip(*seen, strict=True), **options)

        given = {"cache_seqlens": ints(lengths), "num_splits": appended}
        if appended:
            given |= {"k": k, "v": v}
        if interleaved is not None:
            given |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
        if padded:
            given["cache_leftpad"] = ints(pads)
        if storage == "indexed":
            given["cache_batch_idx"] = ints(rows)
        if storage == "paged":
            given["block_table"] = paged(caches[0])[1]
            caches, expected = (torch.stack([paged(x)[0] for x in c]) for c in (caches, expected))
        untouched = q.clone(), k.clone(), ints(lengths)
        out, lse = flash_attn_with_kvcache(q, *caches, **given, **options, return_softmax_lse=True)
        assert_near(out, torch.stack(outs))
        assert_near(lse, torch.stack(lses))
        torch.testing.assert_close(caches, expected.float(), equal_nan=True)
        torch.testing.assert_close((q, k, given["cache_seqlens"]), untouched, rtol=0, atol=0)


@pytest.mark.parametrize("length", [None, 9])
@pytest.mark.parametrize("storage", ["rows", "indexed", "paged"])
def test_cache_seqlens_may_be_an_int_or_mean_the_whole_cache(storage, length):
    q, (k, v) = draw(B, 2, H, SIZE), draw(2, B, 24, 2, SIZE)
    rows = [1, 1, 0] if storage == "indexed" else [0, 1, 2]
    outs, _ = attend_each(q, k[rows, :length], v[rows, :length])
    given = {"cache_batch_idx": ints(rows)} if storage == "indexed" else {}
    if storage == "paged":
        (k, given["block_table"]), (v, _) = paged(k), paged(v)
    assert_near(flash_attn_with_kvcache(q, k, v, cache_seqlens=length, **given), torch.stack(outs))


@pytest.mark.parametrize("compiled", [False, True])
def test_padding_sequences_may_all_append_to_one_page(compiled):
    pages, (q, k, v) = draw(2, 4, 4, 2, SIZE), draw(3, 4, 1, 2, SIZE)
    table = ints([[0, 0], [2, 1], [0, 0], [3, 0]])
    where = {"block_table": table, "cache_seqlens": ints([0, 5, 0, 2])}
    expected = pages.clone()
    expected[:, 1, 1], expected[:, 3, 2] = torch.stack([k, v])[:, [1, 3], 0].unbind(1)
    seen = expected[:, [2, 1]].flatten(1, 2)[:, :6], expected[:, 3, :3]
    outs, _ = attend_each(q[[1, 3]], *zip(*seen, strict=True))
    run = flash_attn_with_kvcache
    run = torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run
    caches = [x.clone() for x in pages]
    assert_near(run(q, *caches, k, v, **where)[[1, 3]], torch.stack(outs))
    assert torch.stack(caches)[:, 1:].equal(expected[:, 1:])


def test_cache_batch_idx_and_cache_leftpad_copy_nothing():
    q, row = draw(2, 1, H, SIZE), draw(1, 1, 2, SIZE)
    cache = row.expand(2**20, 2**22, 2, SIZE)  # two rows of it would be 1 GiB, and all 512 TiB
    where = {"cache_batch_idx": ints([2**20 - 1, 5]), "cache_leftpad": ints([2**22 - 3] * 2)}
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        out = flash_attn_with_kvcache(q, cache, cache, **where)
    sizes = [max(e.cpu_memory_usage, e.device_memory_usage) for e in profile.events()]
    assert 0 < max(sizes) < 2**24
    assert_near(out, row.repeat_interleave(2, 2).expand_as(q))


def test_the_cache_takes_tensors_that_require_a_gradient_and_gives_none():
    q, k, v = draw(3, B, 1, 2, SIZE).requires_grad_()
    caches = draw(2, B, 24, 2, SIZE)
    out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0)
    assert_near(out, v.detach())
    assert torch.is_grad_enabled() and not out.requires_grad and not caches.requires_grad


@pytest.mark.parametrize(
    ("message", "given"),
    [
        ("need cache_seqlens", {"cache_seqlens": None}),
        ("capacity 24", {"cache_seqlens": 23}),
        ("together", {"v": None}),
        ("need each other", {"rotary_cos": tables(24, 4)[0]}),
        ("have 4 rows", dict(zip(["rotary_cos", "rotary_sin"], tables(4, 4), strict=True))),
        ("not both", {"cache_batch_idx": [0, 1, 2], "block_table": [[0], [1], [2]]}),
        (r"cache_batch_idx must have shape \(3,\)", {"cache_batch_idx": [0]}),
        ("cache_leftpad", {"cache_leftpad": [0, 1]}),
        ("k_cache must have a row", {"k_cache": draw(1, 24, 2, SIZE)}),
        ("q must have 4 axes", {"q": draw(B, H, SIZE)}),
    ],
)
def test_a_bad_call_leaves_the_cache_alone(message, given):
    caches, (q, k, v) = draw(2, B, 24, 2, SIZE), draw(3, B, 2, 2, SIZE)
    good = {"q": q, "k_cache": caches[0], "v_cache": caches[1], "k": k, "v": v, "cache_seqlens": 3}
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(**good | given)
    assert caches.equal(draw(2, B, 24, 2, SIZE))


@pytest.mark.parametrize("rows", [[0, 1, 3], [0, 1, -1], [0, 1, 1]])
def test_a_row_outside_the_cache_or_written_twice_is_refused_on_the_cpu(rows):
    caches, (q, k, v) = draw(2, B, 24, 2, SIZE).cpu(), draw(3, B, 2, 2, SIZE).cpu()
    with pytest.raises(ValueError, match="cache_batch_idx"):
        flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=3, cache_batch_idx=rows)
    assert caches.equal(draw(2, B, 24, 2, SIZE).cpu())


def test_shapes_that_tilewise_would_read_otherwise_are_refused():
    x, cu = draw(2, 4, 2, SIZE), ints([0, 4])
    with pytest.raises(ValueError, match="k must have 4 axes"):
        flash_attn_func(x, x[0], x[0])
    with pytest.raises(ValueError, match="one batch size"):
        flash_attn_func(x[:1], x, x)
    with pytest.raises(TypeError, match="v must be a torch tensor"):
        flash_attn_func(x, x, None)
    with pytest.raises(TypeError, match="window_size"):
        flash_attn_func(x, x, x, window_size=3)
    with pytest.raises(ValueError, match=r"qkv must be \(..., 3, H, D\)"):
        flash_attn.flash_attn_qkvpacked_func(x[None])
    with pytest.raises(ValueError, match="q must have 3 axes"):
        flash_attn_varlen_func(x[0, :, 0], x[0], x[0], cu, cu, 4, 4)
    with pytest.raises(ValueError, match="dropout_p must be 0"):
        flash_attn_varlen_func(x[0], x, x, cu, cu, 4, 4, 0.1, block_table=ints([[0]]))
    with pytest.raises(ValueError, match="cu_seqlens_k must have the 3 entries"):
        flash_attn_varlen_func(x[0], x, x, ints([0, 1, 4]), cu, 4, 4, block_table=ints([[0], [1]]))


def test_a_paged_cache_serves_an_empty_batch():
    q, pages, table = draw(0, 1, 2, 16), draw(3, 4, 2, 16), ints([[0, 1]])[:0]
    assert flash_attn_with_kvcache(q, pages, pages, block_table=table).shape == q.shape
