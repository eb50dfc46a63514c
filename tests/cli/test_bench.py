"""The benchmark on small sizes: it checks answers, counts work and reports. No speed is tested."""

import json
import math
import subprocess
import sys
from argparse import ArgumentParser
from dataclasses import replace
from itertools import count, islice

import numpy as np
import pytest
import torch

import tilewise
from tilewise.cli import bench
from tilewise.cli.bench import cpu, report, suites, sweep, timing
from tilewise.cli.bench.contenders import contender, ours, sdpa
from tilewise.cli.bench.contenders.contender import DecodeLoop, SingleCall
from tilewise.cli.bench.frameworks import Torch
from tilewise.cli.bench.inputs import Inputs
from tilewise.cli.bench.oracle import Oracle
from tilewise.cli.bench.results import Limits, Result
from tilewise.cli.bench.timing import Timing
from tilewise.cli.bench.wall_clock import clock

SUITE = {w.name: w for w in suites.CPU}
LIMITS = Limits({"float32": 100e9, "bfloat16": 200e9, "read": 10e9})


def small(w):
    shrunk = replace(
        w,
        batch=min(w.batch, 3),
        heads=(2 * w.group, 2),
        keys=70,
        queries=w.queries and min(w.queries, 24),
        dim=16,
        dim_v=w.dim_v and 8,
        shortest=w.shortest and 5,
        window=w.window and 9,
        listed=w.listed and 12,
        key_block=w.key_block and 4,
        layers=min(w.layers, 2),
        cold=False,
    )
    return shrunk.growing(3) if w.layers else replace(shrunk, schedule=w.schedule[:3])


def one_call(w, steps):
    """A clock that runs one call in a turn, and reports that it took a second."""
    return lambda: [1.0 for step in islice(steps, 1) if step() is not None]


def errors(*contenders):
    """Checks and runs the contenders in this process. FlexAttention has a test of its own."""
    local = [replace(c, isolated=False) for c in contenders if c.column != "FlexAttention"]
    return [result.error for result in timing.measure(local, one_call, 0, None)]


def peer(form, w, build=sdpa.plain, column="peer", **options):
    return SingleCall(column, form, w, build, framework=Torch(), **options)


def parse(*argv):
    parser = ArgumentParser()
    bench.add_arguments(parser)
    return parser.parse_args(map(str, argv))


@pytest.mark.parametrize(
    "name", [w.name for w in (*suites.FIXED, *suites.CHANGING, *suites.SELECTED)]
)
def test_every_form_of_every_peer_matches_the_oracle(name):
    assert set(errors(*cpu.peers(small(SUITE[name])))) == {None}


@pytest.mark.parametrize("w", suites.DERIVATIVES, ids=lambda w: w.name)
def test_a_tangent_and_a_penalty_match_the_oracle_and_a_wrong_one_does_not(w):
    def with_wrong_derivatives(inputs, put):
        attend = tilewise.attention
        return lambda q, k, v: attend(q, k, v) + (x := (q - q.detach())) * (x if second else 1)

    w, second = small(w), w.derivative == "penalty"
    right = *cpu.peers(w), *(ours.contender(replace(w, via=via)) for via in ("torch", "jax"))
    assert errors(*right) == [None] * 3
    (error,) = errors(peer("", w, with_wrong_derivatives))
    assert ("the penalty's gradient of q" if second else "the tangent") in error


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "name", ["window", "packed", "padded", "documents", "bias", "rule-tree", "rule-t5"]
)
def test_flex_attention_gets_the_rule_that_the_workload_describes(name, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    (flex,) = (c for c in cpu.peers(small(SUITE[name])) if c.column == "FlexAttention")
    flex.start()


@pytest.mark.parametrize("name", ["documents", "padded", "packed"])
def test_peers_may_loop_over_sequences_and_widen_half_precision(name):
    forms = {(c.column, c.form[:4], c.workload.dtype) for c in cpu.peers(half(name))}
    for column in "SDPA", "onnxruntime":
        assert {(column, "loop", "float16"), (column, "loop", "float32")} <= forms


def test_tilewise_is_given_the_lists_and_only_listed_pairs_count():
    w = replace(small(SUITE["selected-blocks"]), via="torch")
    assert errors(ours.contender(w)) == [None]
    assert w.flops == 2 * (16 + 16) * w.heads[0] * 24 * 12


def half(name):
    return replace(SUITE[name], dtype="float16")


@pytest.mark.parametrize("w", suites.CHANGING, ids=lambda w: w.name)
def test_no_call_of_a_schedule_repeats_the_lengths_of_another(w):
    lengths = [tuple(w.call(n).k_lens) for n in range(len(w.schedule))]
    assert len(set(lengths)) == len(lengths) >= 30
    assert errors(ours.contender(replace(small(w), via="torch"))) == [None]


def test_contenders_get_the_same_lengths_once_each():
    w, seen = SUITE["changing-train"], {"first": [], "second": []}
    w = replace(w, dim=8, schedule=w.schedule[:20])

    def watching(name):
        def build(inputs, put):
            return lambda q, k, v: seen[name].append(q.shape) or sdpa.plain(inputs, put)(q, k, v)

        return peer("", w, build, name)

    timing.measure([*map(watching, seen)], clock, 100, None)
    assert seen["first"] == seen["second"]
    assert len(set(seen["first"])) == len(seen["first"]) == 20


@pytest.mark.parametrize("name", ["changing-append-12", "changing-kvcache-32"])
def test_every_step_of_a_decoding_loop_appends(name):
    w = replace(small(SUITE[name]), via="torch")
    inputs = Inputs(w)
    for loop in ours.contender(w), *cpu.peers(w):
        assert isinstance(loop, DecodeLoop)
        for n, step in enumerate(loop.build(inputs, Torch().put)):
            Oracle(inputs.for_call(n)).check_output(step(), Torch().get)


def test_a_score_is_the_median_of_warm_calls_and_a_slow_form_is_dropped():
    w = small(SUITE["tiny"])
    times = iter([iter([99, 1, 5, 3]), count(50), count(50)])

    def scripted(w, steps):
        own = next(times)
        return lambda: [next(own) / 1024]

    contenders = [peer("fast", w), peer("slow", w), peer("slow", w, column="other")]
    results = timing.measure([replace(c, compiles=True) for c in contenders], scripted, 0, None)
    assert [result.seconds * 1024 for result in results] == [3, math.inf, 52]


@pytest.mark.parametrize(
    ("name", "via"),
    [
        ("window", "numpy"),
        ("documents", "numpy"),
        ("decode-paged-int8", "numpy"),
        ("rule-tree", "numpy"),
        ("rule-t5", "torch"),
        ("train-packed", "torch"),
        ("train-packed", "flash_attn"),
        ("train-bias", "jax"),
        ("train-window", "transformers"),
    ],
)
def test_tilewise_gets_the_call_that_the_workload_describes(name, via):
    w = replace(small(SUITE[name]), via=via)
    w = replace(w, layout="bshd") if via == "transformers" else w
    assert errors(ours.contender(w)) == [None]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda q, k, v: (q, k, v * math.nan), "the output"),
        (lambda q, k, v: (q, k.flip(2), v), "the output"),
        (lambda q, k, v: (q, 2 * k - k.detach(), v), "the gradient of k"),
    ],
)
def test_a_wrong_answer_gets_no_time_and_the_others_go_on(spoil, complaint, dtype):
    w = replace(small(SUITE["train-prefill"]), dtype=dtype)

    def wrong(inputs, put):
        return lambda *qkv: sdpa.plain(inputs, put)(*spoil(*qkv))

    bad, good = timing.measure([peer("bad", w, wrong), peer("good", w)], one_call, 0, None)
    assert complaint in bad.error
    assert (bad.seconds, good.seconds) == (math.inf, 1)


def test_inputs_do_not_depend_on_where_they_are_allocated():
    copies = [Inputs(small(SUITE["encoder"])).operands["q"] for _ in range(8)]
    assert all(x.ctypes.data % 64 == 0 and np.array_equal(x, copies[0]) for x in copies)


def test_a_cold_cache_rotates_through_separate_buffers(monkeypatch):
    w, seen = replace(small(SUITE["decode"]), cold=True), set()
    monkeypatch.setattr(contender, "COLD_BYTES", 3 * w.bytes_read)

    def watched(inputs, put):
        return lambda q, k, v: seen.add(k.data_ptr()) or sdpa.plain(inputs, put)(q, k, v)

    timing.measure([peer("", w, watched)], one_call, 0, None)
    assert len(seen) == 3


def test_work_counts_only_what_is_visible():
    documents = SUITE["documents"].documents_packed().lengths
    assert sum(documents) == 4096 and len(set(documents)) == 8
    assert SUITE["encoder"].flops == 8 * 12 * 512**2 * 256
    assert SUITE["train-prefill"].flops == 3.5 * 8 * (4096 * 4097 / 2) * 512
    assert SUITE["window"].flops == 16 * (4096 * 128 - 128 * 127 / 2) * 256
    assert SUITE["documents"].flops == 8 * sum(n * (n + 1) / 2 for n in documents) * 256
    assert SUITE["rule-chunks"].flops == 8 * 8 * (512 * 513 / 2) * 256
    assert SUITE["decode"].bytes_read == 4 * (8 * 8192 * 256 + 32 * 128) * 4
    assert np.mean(SUITE["padded"].k_lens) / 256 == pytest.approx(1 / 3, abs=0.01)


def test_a_report_has_each_columns_best_form_and_a_mean_for_each_dtype():
    peers = [Timing("torch", "slow", [0.9]), Timing("torch", "fast", [0.4])]
    peers.append(Timing("ort", "x", error="no"))
    rows = ("encoder", "float32", 0.05), ("bias", "float32", 0.8), ("bias", "bfloat16", 0.1)
    results = [
        Result(replace(SUITE[name], dtype=dtype), [Timing(ours.COLUMN, "", [seconds]), *peers])
        for name, dtype, seconds in rows
    ]
    data = report.summarise(cpu.machine(1), results, LIMITS)
    json.dumps(data, allow_nan=False)
    means = {mean["dtype"]: mean["speedup"] for mean in data["geometric_means"]}
    assert means == pytest.approx({"float32": 2, "bfloat16": 4})
    assert "- encoder, float32: ort (x) failed. no" in report.markdown(data).splitlines()
    worst_first = report.sweep_markdown(data).splitlines()[2:5]
    assert [line.split()[1] for line in worst_first] == ["bias", "bias", "encoder"]


def test_a_sweep_covers_its_ranges_and_every_entry_point():
    cases = [sweep.draw(0, n, threads=4) for n in range(200)]
    assert {w.via for w in cases} == {*sweep.ENTRY_POINTS}
    assert {w.layout for w in cases} == {*sweep.LAYOUT_LACKS}
    assert {w.threads for w in cases} == {1, 4}
    assert all(any(getattr(w, option) for w in cases) for option in sweep.CHANCES)
    assert any(w.mask and w.window for w in cases)
    assert any(w.transposed and w.cached for w in cases)
    assert 50 < sum(bool(w.schedule) for w in cases) < 150
    assert max(w.rows for w in cases) > 16_384
    assert max(w.flops for w in cases if w.rows < sweep.LONG_TOKENS) <= sweep.MAX_FLOPS
    assert max(w.flops for w in cases) <= sweep.LONG_FLOPS
    vias = {sweep.draw(0, n, 1, missing=["jax", "transformers"]).via for n in range(50)}
    assert vias == {"numpy", "torch", "sdpa", "flash_attn"}


@pytest.mark.parametrize("name", ["prefix", "decode", "decode-paged-int8"])
def test_transposed_keys_and_values_reach_the_contenders_as_they_are_stored(name):
    w = replace(small(SUITE[name]), transposed=True)
    assert all(Torch().put(Inputs(w).operands[x]).stride(-2) == 1 for x in "kv")
    assert set(errors(*cpu.sdpa_peers(w))) == {None}


def test_sdpa_matches_the_oracle_with_alibi_far_behind_padding():
    w = replace(small(SUITE["encoder"]), keys=4000, queries=7, shortest=400, alibi=True)
    assert errors(*sdpa.contenders(replace(w, dtype="bfloat16"))) == [None]


def test_sdpa_matches_the_oracle_on_random_cases(monkeypatch):
    monkeypatch.setattr(sweep, "MAX_ELEMENTS", 2**15)
    monkeypatch.setattr(sweep, "LONG_CHANCE", 0)
    for n in range(30):
        w = sweep.draw(0, n, threads=1)
        assert set(errors(*cpu.sdpa_peers(w))) == {None}, w


def test_the_command_prints_and_saves_json_and_draws_a_chart(tmp_path, capsys):
    saved, chart = tmp_path / "run.json", tmp_path / "run.svg"
    args = parse(
        "--only",
        "t?ny",
        "--dtype",
        "float32",
        "--seconds",
        0,
        "--json",
        "--save",
        saved,
        "--chart",
        chart,
    )
    assert bench.run(args) == 0
    data = json.loads(capsys.readouterr().out)
    (row,) = data["results"]
    assert row["peers"].keys() == {"SDPA", "onnxruntime"}
    assert all(
        peer["speedup"] == peer["seconds"] / row["seconds"] for peer in row["peers"].values()
    )
    assert json.loads(saved.read_text()) == data
    assert "<svg" in chart.read_text()


def test_the_command_works_without_torch():
    script = (
        "import sys; sys.modules.update(torch=None, onnxruntime=None)\n"
        "from tilewise.cli import main\n"
        "sys.exit(main())"
    )
    command = [sys.executable, "-c", script, "bench", "--only", "tiny", "--dtype", "float32"]
    table = subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout
    assert "| tiny" in table
    assert "SDPA" not in table


@pytest.mark.parametrize(
    "argv", [("--only", "encodr"), ("--chart", "run.txt"), ("--sweep", "--device", "cuda")]
)
def test_a_bad_option_is_refused_before_anything_is_timed(argv, capsys):
    assert bench.run(parse(*argv)) == 2
    assert argv[0] in capsys.readouterr().err


def test_a_penalty_in_float16_matches_the_oracle_at_its_full_length():
    w = replace(SUITE["gradient-penalty"], dtype="float16", via="torch")
    assert errors(ours.contender(w)) == [None]
