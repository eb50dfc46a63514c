"""The benchmark on small sizes: it checks answers, counts work and reports. No speed is tested."""

import json
import math
import subprocess
import sys
from argparse import ArgumentParser
from dataclasses import replace

import numpy as np
import pytest

from tilewise.cli import bench
from tilewise.cli.bench import cpu, cuda, race, report, suites, sweep
from tilewise.cli.bench.contenders import Contender, ours, sdpa
from tilewise.cli.bench.frameworks import Torch
from tilewise.cli.bench.inputs import Inputs
from tilewise.cli.bench.race import Time
from tilewise.cli.bench.results import Limits, Result

SUITE = {w.name: w for w in suites.CPU}
LIMITS = Limits({"float32": 100e9, "bfloat16": 200e9, "read": 10e9})


def small(w):
    return replace(
        w,
        batch=min(w.batch, 3),
        heads=(2 * w.group, 2),
        keys=64,
        queries=w.queries and min(w.queries, 24),
        dim=16,
        dim_v=w.dim_v and 8,
        shortest=w.shortest and 5,
        window=w.window and 9,
        cold=False,
    )


def errors(*contenders):
    """Checks the contenders in this process, without timing them."""
    local = [replace(contender, isolated=False) for contender in contenders]
    return [time.error for time in race.run(local, cpu.clock, 0, None)]


def parse(*argv):
    parser = ArgumentParser()
    bench.add_arguments(parser)
    return parser.parse_args(map(str, argv))


@pytest.mark.parametrize("name", SUITE)
def test_every_form_of_every_peer_matches_the_oracle(name):
    assert set(errors(*cpu.peers(small(SUITE[name])))) == {None}


@pytest.mark.parametrize(
    ("name", "via"),
    [
        ("window", "numpy"),
        ("documents", "numpy"),
        ("decode-paged-int8", "numpy"),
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

    contenders = [Contender("peer", "", w, build, Torch()) for build in (wrong, sdpa.plain)]
    bad, good = race.run(contenders, lambda w, steps: lambda: 1e-9, 1, None)
    assert complaint in bad.error
    assert (bad.seconds, good.seconds) == (math.inf, 1e-9)


def test_inputs_do_not_depend_on_where_they_are_allocated():
    copies = [Inputs(small(SUITE["encoder"])).operands["q"] for _ in range(8)]
    assert all(x.ctypes.data % 64 == 0 and np.array_equal(x, copies[0]) for x in copies)


def test_a_cold_cache_rotates_through_separate_buffers(monkeypatch):
    w, seen = replace(small(SUITE["decode"]), cold=True), set()
    monkeypatch.setattr(race, "COLD_BYTES", 3 * w.bytes_read)

    def watched(inputs, put):
        return lambda q, k, v: seen.add(k.data_ptr()) or sdpa.plain(inputs, put)(q, k, v)

    race.run([Contender("peer", "", w, watched, Torch(), compiles=True)], cpu.clock, 1, None)
    assert len(seen) == 3


def test_work_counts_only_what_is_visible():
    assert SUITE["encoder"].flops == 8 * 12 * 512**2 * 256
    assert SUITE["train-prefill"].flops == 3.5 * 8 * (4096 * 4097 / 2) * 512
    assert SUITE["window"].flops == 16 * (4096 * 128 - 128 * 127 / 2) * 256
    assert SUITE["documents"].flops == 8 * 8 * (512 * 513 / 2) * 256
    assert SUITE["decode"].bytes_read == 4 * (8 * 8192 * 256 + 32 * 128) * 4
    assert np.mean(SUITE["padded"].k_lens) / 256 == pytest.approx(1 / 3, abs=0.01)


@pytest.mark.parametrize(
    ("peer", "dtype", "expected"),  # in units of the float32 limit
    [
        (1.5, "float32", 1 / 0.85),
        (1.0, "bfloat16", 0.5 / 0.85),
        (4.0, "float32", 2.0),
        (50.0, "bfloat16", 2.5),
        (math.inf, "float32", math.inf),
    ],
)
def test_the_target_is_twice_the_peer_or_near_the_limit_with_a_floor(peer, dtype, expected):
    w = replace(SUITE["encoder"], dtype=dtype)
    unit = w.flops / 100e9
    result = Result(w, [Time("SDPA", "plain", peer * unit)])
    assert cpu.target(result, LIMITS) == pytest.approx(expected * unit)


def test_dense_attention_on_a_gpu_must_meet_both_of_its_targets():
    times = [Time("flash", "", 1.3), Time("cuDNN", "", 0.6)]
    assert cuda.target(Result(suites.CUDA[0], times), LIMITS) == pytest.approx(0.8)
    assert cuda.target(Result(suites.CUDA[0], times[:1]), LIMITS) == math.inf


def test_a_report_shows_each_columns_best_form_and_why_a_cell_is_blank():
    peers = [Time("torch", "slow", 0.9), Time("torch", "fast", 0.4), Time("ort", "x", error="no")]
    results = [
        Result(SUITE[name], [Time(ours.COLUMN, "", seconds), *peers])
        for name, seconds in (("encoder", 0.05), ("bias", 0.8))
    ]
    data = report.summarise(cpu.machine(1), results, LIMITS)
    json.dumps(data, allow_nan=False)
    assert [row["target_met"] for row in data["results"]] == [True, False]
    assert data["geometric_mean"] == pytest.approx({"torch": 2, "ort": None, "fastest peer": 2})
    lines = report.markdown(data, sweep=True).splitlines()
    assert [line.split()[1] for line in lines[2:4]] == ["bias", "encoder"]
    assert "- encoder, float32: ort (x) failed. no" in lines


def test_a_sweep_covers_its_ranges_and_every_entry_point():
    cases = [sweep.draw(0, n, threads=4) for n in range(200)]
    assert {w.via for w in cases} == {*sweep.ENTRY_POINTS}
    assert {w.layout for w in cases} == {*sweep.LAYOUT_LACKS}
    assert {w.threads for w in cases} == {1, 4}
    assert all(any(getattr(w, option) for w in cases) for option in sweep.CHANCES)
    assert max(w.rows for w in cases) > 16_384
    assert max(w.flops for w in cases if w.rows < sweep.LONG_TOKENS) <= sweep.MAX_FLOPS
    assert max(w.flops for w in cases) <= sweep.LONG_FLOPS
    vias = {sweep.draw(0, n, 1, missing=["jax", "transformers"]).via for n in range(50)}
    assert vias == {"numpy", "torch", "sdpa", "flash_attn"}


def test_sdpa_matches_the_oracle_with_alibi_far_behind_padding():
    w = replace(small(SUITE["encoder"]), keys=4000, queries=7, shortest=400, alibi=True)
    assert errors(*cpu.plain_peer(replace(w, dtype="bfloat16"))) == [None]


def test_sdpa_matches_the_oracle_on_random_cases(monkeypatch):
    monkeypatch.setattr(sweep, "MAX_ELEMENTS", 2**15)
    monkeypatch.setattr(sweep, "LONG_CHANCE", 0)
    for n in range(30):
        w = sweep.draw(0, n, threads=1)
        assert errors(*cpu.plain_peer(w)) == [None], w


def test_the_command_prints_and_saves_json_and_draws_a_chart(tmp_path, capsys):
    saved, chart = tmp_path / "run.json", tmp_path / "run.svg"
    args = parse(
        "--only", "t?ny", "--dtype", "float32", "--json", "--save", saved, "--chart", chart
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
