import numpy as np
import pytest

from tests.rules.graphs import values
from tilewise.rules import builtin, graph
from tilewise.rules.derivative import ONE, ZERO, gradients, tangent
from tilewise.rules.graph import COTANGENT, SCORE, SOFTCAP, apply, where

X = graph.read("captured0", "float")
AT = np.linspace(0.15, 2.85, 10)


def at(root, score=AT, x=1.3, **inputs):
    given = {SCORE: np.asarray(score), COTANGENT: np.float64(3), SOFTCAP: np.float64(1.7)}
    return values([root], given, {"captured0": np.asarray(x)}, real="float64")[0]


SMOOTH = {
    **{op: apply(op, SCORE * X) for op in (*graph.FUNCTIONS, "neg")},
    **{op: apply(op, SCORE, X) for op in ("add", "sub", "mul", "div", "min", "max")},
    "abs": abs(SCORE - X),
    "where": where(SCORE > 1, SCORE * SCORE, X * SCORE) * SCORE,
    "cap": builtin.cap(SCORE * X) * X,
}


@pytest.mark.parametrize("name", SMOOTH)
def test_both_modes_match_finite_differences(name):
    root, step = SMOOTH[name], 1e-6
    by_score = (at(root, AT + step) - at(root, AT - step)) / (2 * step)
    by_x = (at(root, x=1.3 + step) - at(root, x=1.3 - step)) / (2 * step)
    found = gradients(root, COTANGENT)
    assert np.allclose(at(found[SCORE]), 3 * by_score, atol=1e-7)
    assert np.allclose(at(found[X]), 3 * by_x, atol=1e-7)
    assert np.allclose(
        at(tangent(root, {SCORE: ONE, X: COTANGENT})), by_score + 3 * by_x, atol=1e-7
    )


def test_a_branch_that_is_not_taken_adds_nothing():
    root = where(SCORE > 0, apply("sqrt", SCORE) * X, SCORE)
    assert at(gradients(root)[SCORE], [-1.0, 0.0]).tolist() == [1, 1]
    assert at(gradients(root)[X], [-1.0, 0.0]).tolist() == [0, 0]
    assert at(tangent(root, {SCORE: ONE, X: ONE}), [-1.0, 0.0]).tolist() == [1, 1]


def test_equal_operands_share_the_gradient():
    assert at(gradients(apply("max", SCORE, X))[X], [1.0, 1.3, 2.0]).tolist() == [1, 0.5, 0]


def test_the_simplest_derivatives_cost_nothing():
    assert gradients(SCORE + X, COTANGENT) == {SCORE: COTANGENT, X: COTANGENT}
    assert gradients(SCORE + apply("detach", X))[X] is ZERO
    ratio = builtin.cap(SCORE).args[1]
    assert gradients(builtin.cap(SCORE), COTANGENT)[SCORE] is COTANGENT * (1 - ratio * ratio)
