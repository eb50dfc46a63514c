"""The public functions that look at the weights. Each makes a call that has no values."""

from typing import Any, Unpack, cast

from tilewise.api import accept_call, given_offsets, select_keys
from tilewise.arrays.accept import add_ranges
from tilewise.problem.call import Array, Kind, check_options, flag
from tilewise.typing import A, Shaped, WeightOptions

_NAMES = (*WeightOptions.__annotations__,)


def attention_weights(q: A, k: Shaped, **options: Unpack[WeightOptions]) -> A:
    """The softmax weights by which `attention` multiplies the values.

    They are differentiable, and with the same `seed` they have the same dropout. A hidden key
    weighs 0. With a sink, a row sums to less than 1. To get only some rows, pass a slice of q
    together with its `q_offset`.

    Args:
        q: `(..., Hq, Sq, D)`, or `(Sq, D)` for one head. NumPy, torch or JAX; any strides.
        k: `(..., Hkv, Sk, D)`, where Hkv divides Hq. Leading axes broadcast.
        options: those of `attention`, except the ones that ask for further results.

    Returns:
        `(..., Hq, Sq, Sk)` in the dtype of q, whatever `layout` is.

    >>> import numpy as np
    >>> attention_weights(np.zeros((2, 8)), np.zeros((2, 8)), causal=True)
    array([[1. , 0. ],
           [0.5, 0.5]])
    """
    return _weigh("weights", q, k, options)


def key_mass(q: A, k: Shaped, **options: Unpack[WeightOptions]) -> A:
    """The attention that each key receives: `attention_weights` summed over the queries.

    It takes linear memory, and has no gradient. The arguments are those of `attention_weights`.

    Returns:
        `(..., Hq, Sk)` in float32 (float64 for float64), whatever `layout` is.

    >>> import numpy as np
    >>> key_mass(np.zeros((2, 8)), np.zeros((2, 8)), causal=True)
    array([1.5, 0.5])
    """
    return _weigh("mass", q, k, options)


def _weigh(kind: Kind, q: A, k: Shaped, given: Any) -> A:
    for name in given:
        if name not in _NAMES:
            function = "key_mass" if kind == "mass" else "attention_weights"
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")

    def those(*names: str) -> dict[str, Any]:
        return {name: given[name] for name in names if given.get(name) is not None}

    get = given.get
    causal, q_offset = get("causal", False), get("q_offset")
    options = check_options(
        kind,
        get("layout", "bhsd"),
        causal,
        get("window"),
        get("scale"),
        get("softcap"),
        get("dropout", 0.0),
        get("check_finite", False),
        get("backend"),
        return_max=False,
    )
    if (broadcast := get("broadcast_dropout", False)) is not False:
        options = options._replace(broadcast_dropout=flag("broadcast_dropout", broadcast))
    inputs: dict[str, Array] = {"q": q, "k": k} | those("mask", "bias", "sinks", "alibi_slopes")
    if get("key_indices") is not None or get("key_block", 1) != 1:
        options, inputs = select_keys(options, inputs, get("key_indices"), get("key_block", 1))
    offsets = given_offsets(q_offset, get("k_offset"))
    framework, call = accept_call(options, inputs, offsets, get("seed"))
    add_ranges(call, those("q_range", "k_range"))
    if get("mask_mod") is not None or get("score_mod") is not None:
        aligned = causal or q_offset is not None
        call = framework.with_rules(call, get("mask_mod"), get("score_mod"), aligned)

    if options.layout == "bshd":  # the result has its heads first, and so must q and k
        rows = {name: call.inputs[name] for name in "qk"}
        call.inputs.update({name: x.swapaxes(-3, -2) for name, x in rows.items() if x.ndim > 2})
        call = call._replace(options=call.options._replace(layout="bhsd"))
    if kind == "mass":
        call.inputs.update({name: framework.detach(x) for name, x in call.inputs.items()})
    return cast(A, framework.attend(call, "out")["out"])
