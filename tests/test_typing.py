"""What an editor knows about the public functions.

mypy checks this file together with the source. It reports a wrong `assert_type`, and also each
`type: ignore` whose mistake it has failed to find.
"""

import ast
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, assert_type, get_overloads

import jax
import pytest
from numpy.typing import NDArray
from torch import Tensor

import tilewise
from tilewise.cache.step import Step
from tilewise.flex_attention import AuxOutput, AuxRequest, flex_attention
from tilewise.jax import dot_product_attention


def typed_program(x: Tensor, y: jax.Array, z: NDArray[Any], step: Step, flag: bool) -> None:
    assert_type(tilewise.attention(x, x, x, causal=True, layout="bshd", backend="cpu"), Tensor)
    assert_type(tilewise.attention(y, y, y, return_lse=False), jax.Array)
    assert_type(tilewise.attention(z, z, z, window=(3, None)), NDArray[Any])
    assert_type(tilewise.attention(x, x, x, return_lse=True), tuple[Tensor, Tensor])
    assert_type(tilewise.attention(x, x, x, return_lse=True, return_max=True), tuple[Tensor, ...])
    assert_type(tilewise.attention(x, x, x, return_lse=flag), Tensor | tuple[Tensor, ...])
    assert_type(tilewise.varlen_attention(x, x, x, [0, 3], dropout=0.1), Tensor)
    assert_type(tilewise.cached_attention(y, y, y, 3, return_lse=True), tuple[jax.Array, jax.Array])
    assert_type(step.attend(0, x, x, x), Tensor)
    assert_type(tilewise.merge([x, x], [x, x]), tuple[Tensor, Tensor])
    assert_type(tilewise.attention_weights(x, x, causal=True), Tensor)
    assert_type(tilewise.key_mass(y, y), jax.Array)
    assert_type(tilewise.distributed.attention(x, x, x, causal=True), Tensor)
    assert_type(tilewise.torch.patch().served, int)
    assert_type(tilewise.xformers.memory_efficient_attention(x, x, x), Tensor)
    assert_type(tilewise.flash_attn.flash_attn_func(x, x, x, 0.0, None, True), Tensor | Any)
    assert_type(flex_attention(x, x, x), Tensor)
    assert_type(flex_attention(x, x, x, return_lse=True), tuple[Tensor, Tensor])
    assert_type(flex_attention(x, x, x, return_aux=AuxRequest()), tuple[Tensor, AuxOutput])
    assert_type(dot_product_attention(y, y, y, is_causal=True), jax.Array)
    assert_type(dot_product_attention(y, y, y, return_residual=True), tuple[jax.Array, jax.Array])

    tilewise.attention(x, x, x, layout="bsdh")  # type: ignore[call-overload]
    tilewise.attention(x, x, x, backend="cuda")  # type: ignore[call-overload]
    tilewise.attention(x, x, x, is_causal=True)  # type: ignore[call-overload]
    tilewise.varlen_attention(x, x, x, [0, 3], mask=x)  # type: ignore[call-overload]
    tilewise.tensorflow.attention(x)  # type: ignore[attr-defined]


@pytest.mark.parametrize(
    "function",
    [
        *(tilewise.attention, tilewise.varlen_attention, tilewise.cached_attention, Step.attend),
        *(tilewise.distributed.attention, tilewise.distributed.cached_attention),
        *(dot_product_attention, flex_attention),
    ],
    ids=lambda function: f"{function.__module__}.{function.__name__}",
)
def test_each_overload_has_exactly_the_functions_arguments(function: Callable[..., Any]) -> None:
    arguments = inspect.signature(function).parameters.keys() - {"unsupported"}
    assert len(get_overloads(function)) == (3 if function is dot_product_attention else 4)
    for overload in get_overloads(function):
        named = dict(inspect.signature(overload).parameters)
        if "options" in named:
            (options,) = named.pop("options").annotation.__args__
            named |= options.__annotations__
        assert named.keys() == arguments


def test_the_submodules_that_an_editor_sees_are_those_that_load_on_first_use() -> None:
    nodes = ast.walk(ast.parse(Path(tilewise.__file__).read_text(encoding="utf-8")))
    seen = {node.name for node in nodes if isinstance(node, ast.alias) and node.asname}
    assert seen == {*tilewise._SUBMODULES}
