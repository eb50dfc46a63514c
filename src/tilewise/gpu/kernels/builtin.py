"""The built-in rules of `rules.builtin` as Triton functions of tiles."""

from tilewise.gpu.kernels.render import APPROXIMATE_TANH, render
from tilewise.rules import builtin, derivative, graph
from tilewise.rules.builtin import BIAS, SLOPE
from tilewise.rules.graph import COTANGENT, KV_IDX, Q_IDX, SCORE, SOFTCAP

_CAPPED = builtin.cap(SCORE)
_DISTANCE = graph.cast(Q_IDX - KV_IDX, "float")
_ALIBI = builtin.alibi(SCORE)

cap = render([_CAPPED], (SCORE, SOFTCAP))
approximate_cap = render([_CAPPED], (SCORE, SOFTCAP), texts=APPROXIMATE_TANH)
alibi = render([_ALIBI], (SCORE, SLOPE, _DISTANCE))
add_bias = render([builtin.compose(None, False, ["bias"]).final()], (SCORE, BIAS))

# The slope of the cap takes its tanh from the capped score, which the caller already holds.
_TANH = next(node for node in graph.walk(_CAPPED) if node.op == "tanh")
_CAP_SLOPE = derivative.gradients(_CAPPED)[SCORE]
cap_slope = render([graph.substitute(_CAP_SLOPE, {_TANH: SCORE * (1 / SOFTCAP)})], (SCORE, SOFTCAP))
# ALiBi is linear in its slope, so the slope's gradient is the rule itself, from a score of 0.
alibi_gradient = render(
    [graph.substitute(_ALIBI, {SCORE: graph.constant(0.0), SLOPE: COTANGENT})],
    (COTANGENT, _DISTANCE),
)
