import numpy as np
import pytest
import torch

from tests.cache.model import assert_near, dense, draw, make, run, with_prompt

PARENTS = [-1, 0, -1, 0, 2, 3, 4, 3, 7]
PATHS = [[0], [0, 1], [2], [0, 3], [2, 4], [0, 3, 5], [2, 4, 6], [0, 3, 7], [0, 3, 7, 8]]


def verify(cache, arrays, node=None, layers=2, **options):
    with cache.step({"a": len(PARENTS)}, parents={"a": PARENTS}) as step:
        outs = [step.attend(layer, *arrays, **options) for layer in range(layers)]
        if node is not None:
            step.accept("a", node)
    return outs


def test_each_node_gets_what_its_path_would_get_as_a_chain(backend):
    options = {"alibi_slopes": [0.5, 0.25, 0.125, 0], "sinks": [0.5, -1, 2, 0], "softcap": 2.0}
    options["mask_mod"] = lambda b, h, q_idx, kv_idx: (q_idx + kv_idx) % 4 != 1
    cache = make(layers=1, window=3, device=backend.device)
    prompt, nodes = ([x.to(backend.device) for x in draw(count)] for count in (13, 9))
    cache.add("a")
    run(cache, {"a": 13}, prompt, layers=1, backend=backend.name)
    (out,) = verify(cache, nodes, layers=1, backend=backend.name, **options)
    for node, path in enumerate(PATHS):
        chain = [torch.cat([old, new[path]]) for old, new in zip(prompt, nodes, strict=True)]
        assert_near(out[node], dense(*chain, window=3, **options)[0][-1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize("node", [None, -1, 0, 6, 8])
def test_accept_leaves_the_cache_as_if_the_path_had_been_fed(node, dtype):
    settings = {"window": [None, 3], "dtype": dtype}
    cache, control, nodes = with_prompt(6, **settings), with_prompt(6, **settings), draw(9, seed=1)
    cache.fork("a", "b"), control.fork("a", "b")
    verify(cache, nodes, node)
    path = [] if node in (None, -1) else PATHS[node]
    run(control, {"a": len(path)}, [x[path] for x in nodes])
    for name in "ab":
        torch.testing.assert_close(cache.export(name), control.export(name), rtol=0, atol=0)
    cache.free("b"), control.free("b")
    assert cache.bytes_used == control.bytes_used


@pytest.mark.parametrize("form", [tuple, np.array, lambda x: torch.tensor(x, dtype=torch.int32)])
def test_parents_may_be_an_array(form):
    cache = with_prompt(2)
    with cache.step({"a": 9}, parents={"a": form(PARENTS)}) as step:
        assert step.positions.tolist() == [1 + len(path) for path in PATHS]
        step.attend(0, *draw(9)), step.attend(1, *draw(9))
        step.accept("a", form([8])[0])
    assert cache.length("a") == 6


@pytest.mark.parametrize(
    ("error", "message", "parents", "action"),
    [
        (TypeError, "parents must map", [-1, 0], None),
        (TypeError, r"parents\['a'\] must be a list", {"a": 2}, None),
        (TypeError, r"parents\['a'\]\[1\]", {"a": [-1, 0.0]}, None),
        (ValueError, "not part of the step", {"c": [-1, 0]}, None),
        (ValueError, "each of 2 tokens, got 1", {"a": [-1]}, None),
        (ValueError, r"\[1\] must be the index of an earlier token", {"a": [-1, 1]}, None),
        (ValueError, "node must be from -1 to 1", {"a": [-1, 0]}, lambda s: s.accept("a", 2)),
        (ValueError, "no tree for the sequence 'b'", {"a": [-1, 0]}, lambda s: s.accept("b", 0)),
        (ValueError, "no tree for the sequence 'a'", {}, lambda s: s.accept("a", 0)),
        (ValueError, "causal=True", {"a": [-1, 0]}, lambda s: s.attend(0, *draw(3), causal=False)),
        (RuntimeError, "undone", {"a": [-1, 0]}, lambda s: s.accept("a", 1)),
    ],
)
def test_misuse_is_refused_and_changes_nothing(error, message, parents, action):
    cache = with_prompt(3)
    cache.add("b")
    used = cache.bytes_used
    with pytest.raises(error, match=message), cache.step({"a": 2, "b": 1}, parents) as step:
        action(step)
    assert (cache.length("a"), cache.length("b"), cache.bytes_used) == (3, 0, used)
