"""`check_finite=True`."""

import math
from collections.abc import Callable

import numpy as np

from tilewise.problem.call import Array, Call, is_captured
from tilewise.problem.shapes import default_scale


def check_inputs(call: Call) -> None:
    """A cache's unused slots may hold anything, so its contents are judged by the result."""
    for name in ("q", "k_new", "v_new") if call.options.kind == "cached" else "qkv":
        x = call.inputs.get(name)
        if x is not None and not _all_below_infinity(abs(x)):
            raise ValueError(f"{name} holds a NaN or an infinity, and check_finite is set")


def check_scores(call: Call, out: Array, lse_of: Callable[[Call], Array]) -> None:
    """Raise if a visible score has overflowed, given the result of `call`.

    An overflow to +inf makes `out` NaN. One to -inf would pass for a hidden key and one under a
    softcap for the cap, so the bare scores are run as well, with either sign.
    """
    options, inputs, indices = call
    scale = default_scale(inputs["q"].shape[-1]) if options.scale is None else options.scale
    finite = _all_below_infinity(abs(out))
    if options.rules is not None and options.rules.score is not None:
        options = options._replace(rules=None, numbers=())
        inputs = {name: x for name, x in inputs.items() if not is_captured(name)}
    for signed in (-scale, scale) if options.softcap else (-scale,):
        bare = options._replace(scale=signed, softcap=None, check_finite=False)
        finite = finite and _all_below_infinity(lse_of(Call(bare, inputs, indices)))
    if not finite:
        others: list[str] = [name for name in ("bias", "sinks", "alibi_slopes") if name in inputs]
        others += ["the cache"] * (options.kind == "cached")
        others += ["the result of score_mod"] * (options.rules is not call.options.rules)
        causes = "".join(f", or {name} is not finite" for name in others)
        raise ValueError(f"check_finite is set, and the scores of q and k overflow{causes}")


def _all_below_infinity(x: Array) -> bool:
    with np.errstate(invalid="ignore"):
        return bool((x < math.inf).all())
