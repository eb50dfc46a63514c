"""The stored text of a rule."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import tilewise
from tilewise.rules.evaluate import evaluate, numpy_operations
from tilewise.rules.graph import KV_IDX, OPERATORS, Q_IDX, SCORE, B, H, walk
from tilewise.rules.rules import parse
from tilewise.rules.trace import trace

SAVED = Path(__file__).with_name("format-1.json").read_text().strip()
FLAGS, TABLE = np.arange(12).reshape(2, 6) % 5 > 0, np.linspace(-1, 1, 7)


def mask_mod(b, h, i, j):
    bits = (i << h) ^ (j >> 1) | (i & 2)
    return tilewise.lookup(FLAGS, b, j) & ~(bits % 3 == 0) | (i // 2 != np.minimum(j, 1)) ^ (i <= j)


def score_mod(s, b, h, i, j):
    x = abs(s) + tilewise.lookup(TABLE, np.maximum(i - j, 0)) ** 2
    logs = np.log(x) + np.log2(x) + np.log1p(x) + np.sqrt(x) + np.exp(-x) + np.exp2(s)
    waves = np.sin(s) * np.cos(s) / np.tanh(x) + np.floor(s) + s.astype(int)
    return np.where(i < j, -np.inf, logs + waves + np.sign(s))


def test_a_saved_rule_keeps_its_meaning():
    """Exported programs hold this text, so never save the file again."""
    rules = parse(SAVED)
    assert set(OPERATORS) - {node.op for node in walk(rules.mask, rules.score)} == {"erf"}
    pairs = np.linspace(-2, 2, 6), 1, 2, np.arange(6)[:, None], np.arange(6)
    inputs = dict(zip((SCORE, B, H, Q_IDX, KV_IDX), map(np.asarray, pairs), strict=True))
    arrays, numbers = {"captured0": FLAGS, "captured1": TABLE}, (1, 2, 3, 0, 2, 1, 0)
    found = evaluate(
        [rules.mask, rules.score], inputs, arrays, numbers, numpy_operations("float64")
    )
    assert (found[0] == mask_mod(*pairs[1:])).all()
    np.testing.assert_allclose(found[1], score_mod(*pairs), 1e-14)


def test_equal_rules_are_one_object_however_they_travel():
    rules = trace(mask_mod, score_mod, TABLE).rules
    assert parse(rules.text) is pickle.loads(pickle.dumps(rules)) is copy.deepcopy(rules) is rules


def stored(*nodes, mask=None, version=1):
    score = len(nodes) - 1 if mask is None else None
    return json.dumps({"version": version, "mask": mask, "score": score, "nodes": nodes})


INPUT = ["input", "float", "score"]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "[" * 5000,
        SAVED[:-9],
        stored(INPUT, ["cosh", "float", None, 0]),
        stored(INPUT, ["neg", "float", None, 1]),
        stored(INPUT, ["neg", "float", None, -1]),
        stored(INPUT, ["neg", "int", None, 0]),
        stored(INPUT, ["add", "float", None, 0]),
        stored(INPUT, mask=0),
        stored(["input", "float", "softcap"]),
        stored(["number", "float", 1]),
        stored(["number", "float", 0.0]),
        stored(["constant", "float", "1"]),
        stored(["read", "float", "q"]),
        stored(["read", "float", "bias"]),
        stored(["read", "float", "captured1"]),
        stored(INPUT, ["read", "float", "captured0", 0]),
    ],
    ids=range(18),
)
def test_damaged_text_is_refused(text):
    with pytest.raises(ValueError, match="text of a rule is damaged"):
        parse(text)


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(ValueError, match=r"format 2.*upgrade tilewise"):
        parse(stored(INPUT, version=2))
