"""A traced model stays right at other lengths."""

import io
from unittest import mock

import onnxruntime
import pytest
import torch
from torch.utils import _pytree as pytree
from transformers import DynamicCache
from transformers.integrations.executorch import register_dynamic_cache_export_support

from tests.transformers.models import assert_same, pair
from tests.transformers.test_cache import KEYWORD
from tilewise.arrays.torch import composite
from tilewise.transformers import InPlaceCache


class Output(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, padding):
        return self.model(tokens, attention_mask=padding, use_cache=False)[0] * padding[..., None]


def batch(size, length):
    lengths = torch.randint(1, length + 1, (size, 1))
    return torch.randint(3, 64, (size, length)), (torch.arange(length) < lengths).long()


def export(model, example):
    axes = {0: torch.export.Dim("batch", max=8), 1: torch.export.Dim("length", max=64)}
    return torch.export.export(model, example, dynamic_shapes=(axes, axes)).module()


TRACERS = {
    "export": export,
    "jit.trace": lambda model, example: torch.jit.trace(model, example, check_trace=False),
    "compile": lambda model, _: torch.compile(model, backend="eager", fullgraph=True, dynamic=True),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@torch.no_grad()
def test_an_exported_llama_gives_the_same_logits_in_onnxruntime_at_another_length(dynamo):
    ours, eager = (Output(model).eval() for model in pair("llama"))
    file, axes = io.BytesIO(), {name: {0: "batch", 1: "length"} for name in ("tokens", "padding")}
    how = {"dynamic_shapes" if dynamo else "dynamic_axes": axes, "input_names": [*axes]}
    with mock.patch.object(composite, "attend", wraps=composite.attend) as attend:
        torch.onnx.export(ours, batch(2, 5), file, dynamo=dynamo, **how)
    assert attend.call_count >= 2  # once for each layer
    given = dict(zip(axes, batch(3, 17), strict=True))
    session = onnxruntime.InferenceSession(file.getvalue())
    (logits,) = session.run(None, {name: x.numpy() for name, x in given.items()})
    assert_same(torch.from_numpy(logits), eager(**given))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", ["gemma3_text", "bert"])
@torch.no_grad()
def test_no_size_is_frozen(name, tracer):
    ours, eager = map(Output, pair(name))
    traced = TRACERS[tracer](ours, batch(2, 4))
    for size, length in (3, 17), (2, 3):
        given = batch(size, length)
        assert_same(traced(*given), eager(*given))


@pytest.fixture
def unregistered():
    """torch does not know `DynamicCache`, as in a new process."""
    yield
    if DynamicCache in pytree.SUPPORTED_NODES:
        pytree._deregister_pytree_node(DynamicCache)


def test_mapping_over_the_arguments_of_a_model_keeps_its_cache(unregistered):
    cache = InPlaceCache()
    assert pytree.tree_map_only(torch.Tensor, torch.clone, {"cache": cache})["cache"] is cache


@torch.no_grad()
def test_a_model_is_exported_with_an_in_place_cache(unregistered):
    ours, eager = pair("llama")

    def step(past):
        tokens, cache = torch.randint(3, 64, (2, past + 1)), InPlaceCache(config=ours.config)
        ours(tokens[:, :past], **{KEYWORD: cache})
        return tokens, {"input_ids": tokens[:, past:], KEYWORD: cache}

    lengths = [[{2: torch.export.Dim.DYNAMIC}] * 2] * 2
    shapes = {"input_ids": None, KEYWORD: lengths}
    with pytest.raises(TypeError, match="register_dynamic_cache_export_support"):
        torch.export.export(ours, (), step(5)[1])
    register_dynamic_cache_export_support()
    program = torch.export.export(ours, (), step(5)[1], dynamic_shapes=shapes)
    program.example_inputs = None  # torch does not load a pickled cache
    torch.export.save(program, saved := io.BytesIO())
    tokens, given = step(9)
    logits, cache = torch.export.load(saved).module()(**given).to_tuple()
    assert_same(logits, eager(tokens).logits[:, -1:])
    assert type(cache) is InPlaceCache and cache.get_seq_length() == 10
