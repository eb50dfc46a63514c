"""A whole call on the composite back end: its checks, its append, and attention."""

import math
from dataclasses import replace

import numpy as np

from tilewise.arrays import finite
from tilewise.arrays.accept import host_index
from tilewise.composite.attention import attend
from tilewise.composite.keys import check_entries
from tilewise.composite.rows import with_heads
from tilewise.composite.toolkit import Toolkit
from tilewise.problem import quantise
from tilewise.problem.call import Array, Arrays, Call
from tilewise.problem.dtypes import QUANTISED
from tilewise.problem.sequences import Sequences, check_pages, check_sequences, refuse_nan
from tilewise.problem.shapes import Problem


def run(toolkit: Toolkit, problem: Problem, call: Call) -> Arrays:
    """The outputs of a call whose shapes have been checked.

    While a graph is being traced, the arrays have no contents to check. A wrong index then gives a
    wrong result, and nothing is read out of bounds.
    """
    call, sequences = check_indices(toolkit, problem, call)
    if "key_indices" in call.inputs:
        check_entries(toolkit, problem, call)
    checks = call.options.check_finite and toolkit.contents(call.inputs["q"][..., :0]) is not None
    if checks:
        finite.check_inputs(call)
    if "k_new" in call.inputs:
        if sequences is None:
            raise ValueError(
                "the composite back end cannot append while a graph is being traced, as for ONNX; "
                "write k_new and v_new into the caches before the call"
            )
        _append(toolkit, problem, call, sequences)
    outputs = attend(toolkit, problem, call)
    if checks:

        def lse_of(bare: Call) -> Array:
            return attend(toolkit, replace(problem, options=bare.options), bare)["lse"]

        finite.check_scores(call, outputs["out"], lse_of)
    return outputs


def check_indices(toolkit: Toolkit, problem: Problem, call: Call) -> tuple[Call, Sequences | None]:
    """If the indices' values are known: the call with them read and checked, and its sequences."""
    indices: Arrays = {name: toolkit.contents(x) for name, x in call.indices.items()}
    if toolkit.one_block or any(x is None for x in indices.values()):
        return call, None
    indices = {name: host_index(name, x) for name, x in indices.items()}
    sequences = check_sequences(problem, indices)
    if "block_table" in indices:
        check_pages(problem, sequences, indices["block_table"])
    return call._replace(indices=indices), sequences


def _append(toolkit: Toolkit, problem: Problem, call: Call, sequences: Sequences) -> None:
    operations, inputs, xp = toolkit.operations, call.inputs, toolkit.operations.xp
    for name in problem.without_nan:
        new: Array = toolkit.contents(operations.cast(inputs[name], "float32"))
        refuse_nan(problem, sequences, name, new)
    sequence, key = sequences.new_keys()
    if problem.page_size is not None:
        column, key = np.divmod(key, problem.page_size)
        sequence = call.indices["block_table"][sequence, column]

    def write(name: str, tokens: Array) -> None:
        """`tokens` is `(tokens, heads, columns)`."""
        cache = with_heads(toolkit, inputs[name], problem.axes[name])
        leading = np.unravel_index(sequence, cache.shape[:-3]) if cache.ndim > 3 else ()
        place = tuple(map(toolkit.adopt, (*leading, key)))
        toolkit.swap(cache, -3, -2)[place] = operations.cast(tokens, problem.specs[name].dtype)

    for name in filter(lambda x: f"{x}_new" in inputs, "kv"):
        new = with_heads(toolkit, inputs[f"{name}_new"], problem.axes[f"{name}_new"])
        new = toolkit.swap(new, -3, -2)
        tokens = new.reshape((math.prod(new.shape[:-2]), *new.shape[-2:]))[: len(key)]
        dtype, scales = problem.specs[name].dtype, f"{name}_scale"
        if dtype in QUANTISED:
            tokens, limit = operations.cast(tokens, operations.real), QUANTISED[dtype]
            scale = (
                inputs[scales][..., None] if scales in inputs else operations.array(1.0, "float32")
            )
            if scales in problem.written:
                scale = quantise.token_scale(xp.amax(abs(tokens), -1)[..., None], limit)
                write(scales, scale := operations.cast(scale, problem.specs[scales].dtype))
            tokens = quantise.quantise(
                tokens, operations.cast(scale, operations.real), limit, xp.where
            )
            tokens = xp.round(tokens) if dtype == "int8" else tokens
        write(name, tokens)
