"""`tilewise.distributed` on real processes, against one process.

All of it is one file, so that the processes and their kernels are set up once.
"""

import datetime
import math
import os
import re
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.testing import assert_close

import tilewise
from tests.arrays.samples import D, loss, randn
from tests.distributed.ranks import Ranks
from tilewise import distributed
from tilewise.distributed import ring

EXACT = {"rtol": 1e-12, "atol": 1e-12}
SIZES = pytest.mark.parametrize("size", [2, 3, 4])
SCORES = {"softcap": 4.0, "alibi_slopes": torch.tensor([0.1, 0.2, 0.0, 0.3]).double()}
SCORES["sinks"] = torch.tensor([0.5, -1.0, -math.inf, 3.0]).double()
DOCUMENTS = [0, 3, 3, 25, 26, 35]  # of 37 tokens, so that two belong to none


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory.mktemp("ranks") / "store")
    yield ranks
    ranks.close()


def sample(queries=37, keys=37, batch=(2,), dtype=torch.float64):
    torch.manual_seed(0)
    return [randn(*batch, *rows, D, dtype=dtype) for rows in ((4, queries), (2, keys), (2, keys))]


def leaves(arrays, options, wanted):
    """q, k, v and the options, with new leaves for the inputs whose gradient is wanted."""
    given = dict(zip("qkv", arrays, strict=True)) | options
    chosen = {x: given[x].detach().requires_grad_() for x in wanted or given if _is_float(given[x])}
    return given | chosen, chosen


def _is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


def finite_loss(out, lse):
    return loss((out, lse.nan_to_num(neginf=0.0)))


def on_one_process(arrays, options, wanted=None):
    given, chosen = leaves(arrays, options, wanted)
    if (offsets := given.pop("cu_seqlens", None)) is None:
        results = tilewise.attention(**given, return_lse=True)
    else:
        entries = zip(*(given.pop(name).transpose(1, 2) for name in "qkv"), strict=True)
        parts = [tilewise.varlen_attention(*x, offsets, **given, return_lse=True) for x in entries]
        results = [torch.stack(part).transpose(1, 2) for part in zip(*parts, strict=True)]
    gradients = torch.autograd.grad(finite_loss(*results), list(chosen.values()))
    return [x.detach() for x in (*results, *gradients)]


def on_each_rank(group, arrays, options, wanted=None):
    dim = -3 if options.get("layout") == "bshd" else -2
    given, chosen = leaves(arrays, options, wanted)
    given |= {name: distributed.shard(given[name], group=group, dim=dim) for name in "qkv"}
    out, lse = distributed.attention(**given, group=group, return_lse=True)
    out = distributed.unshard(out, group=group, dim=dim)
    lse = distributed.unshard(lse, group=group, dim=dim + 1)
    gradients = torch.autograd.grad(finite_loss(out, lse), list(chosen.values()))
    for gradient in gradients:
        dist.all_reduce(gradient, group=group)
    return [x.detach() for x in (out, lse, *gradients)]


def check(ranks, size, *call):
    expected = on_one_process(*call)
    for results in ranks.run(size, on_each_rank, *call):
        assert_close(results, expected, **EXACT)


@SIZES
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"causal": True, "window": 6},
        {"window": (2, 11), "scale": -0.5, "lse_base": 2},
        {"causal": True, **SCORES},
        {"causal": True, "dropout": 0.3, "seed": 5},
        {"cu_seqlens": DOCUMENTS},
        {"cu_seqlens": torch.tensor(DOCUMENTS), "causal": True, "window": 9, **SCORES},
    ],
    ids=" ".join,
)
def test_results_and_gradients_equal_one_process_s(ranks, size, options):
    check(ranks, size, sample(), options)


@SIZES
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (3, 3), (0, 5), (5, 0), (9, 30), (30, 9)])
def test_any_lengths_even_with_ranks_that_hold_nothing(ranks, size, queries, keys):
    check(ranks, size, sample(queries, keys), {"causal": True})


def empty_batch(group):
    inputs = (distributed.shard(x, group=group) for x in sample(batch=(0,)))
    return distributed.attention(*inputs, group=group, cu_seqlens=DOCUMENTS).shape


def test_an_empty_batch_of_documents(ranks):
    assert ranks.run(2, empty_batch) == [(0, 4, 19, D), (0, 4, 18, D)]


def test_one_rank_offsets_and_many_tiles(ranks):
    check(ranks, 1, sample(), {"causal": True})
    check(ranks, 3, sample(), {"window": (4, 0), "q_offset": 3, "k_offset": 10})
    check(ranks, 2, sample(701, 701, batch=()), {"causal": True})


def with_rules(run, options):
    """Results and gradients of `run(arrays, options)`, ending with that of the rule's table."""
    table = torch.linspace(-1, 1, 5 * 4 * 7).double().view(5, 4, 7).requires_grad_()
    period = torch.tensor(5)
    rules = {
        "mask_mod": lambda b, h, q_idx, kv_idx: (q_idx + h) % period != kv_idx % 7,
        "score_mod": lambda x, b, h, q_idx, kv_idx: x * table[b, h, (q_idx - kv_idx).clip(-3, 3)],
    }
    grad = torch.autograd.grad

    def after_a_refill(y, leaves):
        period.fill_(3)
        return grad(y, [*leaves, table])

    with mock.patch.object(torch.autograd, "grad", after_a_refill):
        return run(sample(), options | rules)


def with_rules_on_each_rank(group, options):
    return with_rules(lambda *call: cut_up(group, *call), options)


@pytest.mark.parametrize("options", [{"causal": True}, {"cu_seqlens": DOCUMENTS}], ids=" ".join)
def test_rules_see_the_numbering_of_the_unsharded_call(ranks, options):
    expected = with_rules(on_one_process, options)
    assert_close(ranks.run(2, with_rules_on_each_rank, options), [expected] * 2, **EXACT)


def reads_past_an_array(group):
    table = torch.ones(5, 4, 7).double()[:1]  # only the second batch entry fails

    def scaled(score, b, h, q_idx, kv_idx):
        return score * table[b, h, (q_idx - kv_idx).clip(-3, 3)]

    q, k, v = (distributed.shard(x, group=group) for x in sample(queries=1))
    distributed.attention(q, k, v, group=group, causal=True, score_mod=scaled)


def test_a_rule_that_fails_on_one_rank_raises_on_all(ranks):
    assert [type(error) for error in ranks.outcomes(2, reads_past_an_array)] == [IndexError] * 2


def largest_scores(group):
    q, k, v = (distributed.shard(x, group=group) for x in sample())
    _, largest = distributed.attention(q, k, v, group=group, sinks=9.0, return_max=True)
    return distributed.unshard(largest, group=group, dim=-1)


def test_the_largest_score_is_that_of_one_process(ranks):
    _, expected = tilewise.attention(*sample(), sinks=9.0, return_max=True)
    assert_close(ranks.run(3, largest_scores), [expected] * 3, **EXACT)


def cut_up(*call):
    with mock.patch.multiple(ring, MIN_PARCEL=2, MIN_PAIRS={"cpu": 1}):
        return on_each_rank(*call)


@SIZES
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "dropout": 0.3, "seed": 5},
        {"window": (7, 1), **SCORES, "sinks": torch.tensor(0.5).double()},
        {"cu_seqlens": DOCUMENTS, **SCORES},
    ],
    ids=" ".join,
)
def test_the_work_may_be_cut_into_groups_of_heads_and_parcels_of_keys(ranks, size, options):
    expected = on_one_process(sample(), options)
    assert_close(ranks.run(size, cut_up, sample(), options), [expected] * size, **EXACT)


def test_dropout_in_documents_has_the_pattern_of_varlen_attention(ranks):
    check(ranks, 3, sample(batch=(1,)), {"cu_seqlens": DOCUMENTS, "dropout": 0.3, "seed": 5})


def test_other_layouts_matrices_and_shared_keys(ranks):
    q, k, v = sample()
    check(ranks, 3, [x.transpose(1, 2) for x in (q, k, v)], {"causal": True, "layout": "bshd"})
    check(ranks, 3, [x[0, 0] for x in (q, k, v)], {"causal": True})
    check(ranks, 3, [q, k[:1], v[0]], {"causal": True})


@pytest.mark.parametrize("wanted", [["q"], ["v"], ["sinks"]], ids=" ".join)
def test_one_gradient_alone(ranks, wanted):
    check(ranks, 2, sample(), SCORES, wanted)


def test_bfloat16_is_rounded_once(ranks):
    """Then it differs from one process only where a value lies near a tie."""
    arrays = sample(dtype=torch.bfloat16)
    exact, alone = (on_one_process(x, {}) for x in ([x.double() for x in arrays], arrays))
    for ours, theirs, truth in zip(
        ranks.run(2, on_each_rank, arrays, {})[0], alone, exact, strict=True
    ):
        assert ours.dtype == theirs.dtype
        assert (ours - truth).norm() <= 1.1 * (theirs - truth).norm() + 1e-5


def shard_and_restore(group, x):
    part = distributed.shard(x, group=group, dim=1)
    assert torch.equal(part, x[:, distributed.positions(x.shape[1], group=group)])
    return distributed.unshard(part, group=group, dim=1)


@SIZES
@pytest.mark.parametrize("dtype", [torch.int16, torch.bool, torch.bfloat16])
def test_unshard_undoes_shard_which_takes_the_rows_at_positions(ranks, size, dtype):
    for length in (0, 1, 13):
        x = (torch.arange(2 * length).view(2, length) % 7).to(dtype)
        assert all(torch.equal(whole, x) for whole in ranks.run(size, shard_and_restore, x))


def traffic(group, options):
    """The elements that this rank sends in the forward pass, and those that it saves."""
    q, k, v = (distributed.shard(x, group=group).requires_grad_() for x in sample(96, 96, batch=()))
    saved = []
    with (
        mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batches,
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), None.__eq__),
    ):
        distributed.attention(q, k, v, group=group, **options)
    operations = [operation for call in batches.call_args_list for operation in call.args[0]]
    return sum(x.tensor.numel() for x in operations if x.op is dist.isend), sum(saved)


@SIZES
def test_only_visible_rows_of_kv_heads_travel_and_a_rank_keeps_only_its_share(ranks, size):
    row = 2 * 2 * D  # k and v, of two heads
    sent, kept = zip(*ranks.run(size, traffic, {}), strict=True)
    assert sum(sent) == (size - 1) * 96 * row
    assert set(kept) == {96 * (row + 4 * (2 * D + 2)) // size}
    sent, _ = zip(*ranks.run(size, traffic, {"causal": True, "window": 4}), strict=True)
    assert sum(sent) == 2 * (size - 1) * 3 * row  # three rows across each border between ranks


def order_of_events(group):
    events = []

    def noted(owner, name, event):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *x: events.append(event) or original(*x))

    inputs = [distributed.shard(x, group=group) for x in sample()]
    with (
        noted(ring.Exchange, "start", "<"),
        noted(ring.Local, "accumulate", "w"),
        noted(ring.Exchange, "wait", ">"),
    ):
        distributed.attention(*inputs, group=group, causal=True)
    return "".join(events)


def test_each_transfer_is_under_way_during_work(ranks):
    assert all(re.fullmatch("(<w+>){3}w+", x) for x in ranks.run(4, order_of_events))


def generate(group, arrays, prompt, steps, options):
    _, k, v = arrays
    first = dist.get_rank(group) == 0
    room = (0, 0, 0, sum(steps) if first else 1)
    caches = [distributed.shard(x[..., :prompt, :], group=group) for x in (k, v)]
    caches = [torch.nn.functional.pad(x, room, value=math.nan) for x in caches]
    results, generated = [], 0
    for count in steps:
        new = [x.narrow(-2, prompt + generated, count) * (1 if first else math.nan) for x in arrays]
        results += distributed.cached_attention(
            *(new[0], *caches, prompt, generated),
            **options | {"k_new": new[1], "v_new": new[2], "group": group, "return_lse": True},
        )
        generated += count
    return results


@SIZES
@pytest.mark.parametrize(("prompt", "options"), [(30, {"window": 14, **SCORES}), (2, {})])
def test_decode_equals_one_process_and_has_the_same_bits_on_all(ranks, size, prompt, options):
    q, k, v = sample()
    expected = []
    for start, stop in ((prompt, prompt + 1), (prompt + 1, prompt + 4)):
        rows = q[..., start:stop, :], k[..., :stop, :], v[..., :stop, :]
        expected += tilewise.attention(*rows, causal=True, return_lse=True, **options)
    first, *others = ranks.run(size, generate, (q, k, v), prompt, (1, 3), options)
    assert_close(first, expected, **EXACT)
    assert_close(others, [first] * (size - 1), rtol=0, atol=0)


def decode_over_shards(group, q, k, v):
    caches = (distributed.shard(x, group=group) for x in (k, v))
    return distributed.cached_attention(q, *caches, group=group)


def test_decode_over_bare_shards_needs_no_lengths(ranks):
    inputs = sample(queries=2)
    expected = tilewise.attention(*inputs, causal=True)
    assert_close(ranks.run(3, decode_over_shards, *inputs), [expected] * 3, **EXACT)


# What the error must say, and how rank 1 changes its arguments.
ODD = {
    "agree on causal and window": lambda q, k, v: {"causal": True},
    "agree on scale, but rank 0 has None and rank 1 has 0.1": lambda q, k, v: {"scale": 0.1},
    "agree on the shape of sinks": lambda q, k, v: {"sinks": 1.0},
    "agree on cu_seqlens": lambda q, k, v: {"cu_seqlens": [0, 37]},
    "agree on the shape of q": lambda q, k, v: {"q": q[:, :2]},
    "agree on the dtype of q": lambda q, k, v: dict.fromkeys("qkv", q.float()),
    "whether v needs a gradient": lambda q, k, v: {"v": v.requires_grad_()},
    "but shard splits": lambda q, k, v: {"q": q[:, :, :4]},
    "k_offset needs q_offset": lambda q, k, v: {"k_offset": 1},
    "same head size": lambda q, k, v: {"k": k[..., :3]},
    "q must be a torch tensor": lambda q, k, v: {"q": q.numpy()},
    "k must be a plain dense tensor": lambda q, k, v: {"k": k.to("meta")},
    "does not support the option mask": lambda q, k, v: {"mask": torch.tensor(True)},
    "does not support the option check_finite": lambda q, k, v: {"check_finite": True},
    "does not support the option is_causal": lambda q, k, v: {"is_causal": False},
}


def with_one_odd_rank(group, message):
    given = dict(zip("qkv", (distributed.shard(x, group=group) for x in sample()), strict=True))
    if dist.get_rank(group) == 1:
        given |= ODD[message](**given)
    return distributed.attention(**given, group=group)


@pytest.mark.parametrize("message", ODD)
def test_all_ranks_raise_when_one_differs_and_the_next_call_works(ranks, message):
    for outcome in ranks.outcomes(3, with_one_odd_rank, message):
        assert isinstance(outcome, (ValueError, TypeError))
        assert message in str(outcome)
    check(ranks, 3, sample(), {})


def test_all_ranks_raise_when_rank_0_has_no_room_to_append(ranks):
    for outcome in ranks.outcomes(2, append_without_room):
        assert isinstance(outcome, ValueError)
        assert "must have room for 4 tokens, got 3" in str(outcome)


def append_without_room(group):
    q, k, v = sample(1, 3)
    new = k[:, :, :1]
    return distributed.cached_attention(q, k, v, 6, k_new=new, v_new=new, group=group)


def append_where_rank_0_has_lost_count(group):
    q, k, v = sample(1, 8)
    before, new = k.clone(), q[:, :2]
    generated = 2 if dist.get_rank(group) else 0
    with pytest.raises(ValueError, match="agree on generated"):
        distributed.cached_attention(q, k, v, 6, generated, k_new=new, v_new=new, group=group)
    return torch.equal(k, before)


def test_a_refused_append_writes_nothing(ranks):
    assert ranks.run(2, append_where_rank_0_has_lost_count) == [True, True]


def append_to_a_shared_cache(group):
    q, k, v = sample(1, 8)
    new = q[:, :2]
    v = v[:, :1].expand(v.shape)
    return distributed.cached_attention(q, k, v, 6, k_new=new, v_new=new, group=group)


def test_all_ranks_raise_when_the_cache_to_append_to_is_a_broadcast_view(ranks):
    for outcome in ranks.outcomes(2, append_to_a_shared_cache):
        assert isinstance(outcome, ValueError)
        assert "v_cache is a broadcast view" in str(outcome)


def append_to_one_array(group):
    q, k, _ = sample(1, 8)
    return distributed.cached_attention(q, k, k, 6, k_new=q[:, :2], v_new=q[:, 2:4], group=group)


def test_all_ranks_raise_when_one_array_is_to_take_different_keys_and_values(ranks):
    for outcome in ranks.outcomes(2, append_to_one_array):
        assert isinstance(outcome, ValueError)
        assert "k_cache and v_cache share memory" in str(outcome)


def append_to_a_latent_cache(group):
    q, k, _ = sample(1, 6)
    cache = torch.cat([distributed.shard(k, group=group), torch.zeros_like(k)], -2)
    return distributed.cached_attention(q, cache, cache[..., :5], 6, k_new=q[:, :2], group=group)


def test_a_latent_cache_takes_new_keys_alone(ranks):
    q, k, _ = sample(1, 6)
    k = torch.cat([k, q[:, :2]], -2)
    expected = tilewise.attention(q, k, k[..., :5])
    assert_close(ranks.run(2, append_to_a_latent_cache), [expected] * 2, **EXACT)


def append_views_of_the_caches(group, copied):
    q, k, v = sample(1, 8)
    new = [x[..., 1:5, :].clone() if copied else x[..., 1:5, :] for x in (v, k)]
    return distributed.cached_attention(q, k, v, 4, k_new=new[0], v_new=new[1], group=group), k, v


def test_new_tokens_may_be_views_of_the_slots_that_they_overwrite(ranks):
    found, expected = (ranks.run(2, append_views_of_the_caches, copied) for copied in (False, True))
    assert_close(found, expected, rtol=0, atol=0)


def append_after_inference_mode(group, q, k, v):
    with torch.inference_mode():
        caches = [distributed.shard(x[..., :-1, :], group=group) for x in (k, v)]
        caches = [torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in caches]
    new = {"k_new": k[..., -1:, :], "v_new": v[..., -1:, :]}
    return distributed.cached_attention(q, *caches, k.shape[-2] - 1, **new, group=group)


def test_a_cache_made_in_inference_mode_can_be_appended_to_outside_it(ranks):
    inputs = sample(queries=1)
    expected = tilewise.attention(*inputs, causal=True)
    assert_close(ranks.run(2, append_after_inference_mode, *inputs), [expected] * 2, **EXACT)


def second_derivative(group):
    q = distributed.shard(sample()[0], group=group).requires_grad_()
    torch.autograd.grad(distributed.attention(q, q, q, group=group).sum(), q, create_graph=True)


def test_a_second_derivative_raises(ranks):
    assert all(isinstance(x, NotImplementedError) for x in ranks.outcomes(2, second_derivative))


def transformed(group):
    torch.vmap(distributed.attention)(*sample(), group=group)


def test_a_function_transform_raises(ranks):
    assert all(isinstance(x, NotImplementedError) for x in ranks.outcomes(2, transformed))


def decode_with_a_tangent(group):
    q, k, v = sample(queries=1)
    with forward_ad.dual_level():
        decode_over_shards(group, forward_ad.make_dual(q, q), k, v)


def test_a_tangent_raises_and_is_not_dropped(ranks):
    assert all(isinstance(x, NotImplementedError) for x in ranks.outcomes(2, decode_with_a_tangent))


def compiled(group):
    def layer(q, k, v):
        out = distributed.attention(q * 2, k, v, group=group, causal=True)
        return distributed.unshard(out, group=group) + 1

    operations = []

    def backend(graph, _):
        operations.extend(x.target.__name__ for x in graph.graph.nodes if x.op == "call_function")
        return graph

    inputs = [distributed.shard(x, group=group) for x in sample()]
    assert_close(torch.compile(layer, backend=backend)(*inputs), layer(*inputs))
    assert operations == ["mul", "add"]


def test_a_compiled_model_steps_around_the_call(ranks):
    ranks.run(1, compiled)


def lose_a_rank(_):
    """Rank 2 dies between the passes. With this window, only the timeout can tell rank 0."""
    on_each_rank(None, sample(), {})  # compiles the kernels, and brings the ranks into step
    group = dist.new_group(timeout=datetime.timedelta(seconds=4))
    q, k, v = (distributed.shard(x).requires_grad_() for x in sample())
    out = distributed.attention(q, k, v, group=group, window=(2, 2))
    dist.barrier()
    if dist.get_rank() == 2:
        time.sleep(0.2)
        os._exit(1)
    out.sum().backward()


def test_the_others_raise_when_a_rank_dies(ranks):
    """This is the last test, since it uses up the processes."""
    outcomes = ranks.outcomes(4, lose_a_rank)
    assert "Timed out waiting 4000ms" in str(outcomes[0])
    assert [isinstance(x, RuntimeError) for x in outcomes] == [True, True, False, True]
