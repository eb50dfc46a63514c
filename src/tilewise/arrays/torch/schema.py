"""A call as the arguments of an operator.

Programs that `torch.export` has saved hold these arguments, so this is a stored format. Add to it
only at the end of `_LATER`, with a default.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.arrays.accept import host_index
from tilewise.arrays.torch.watchers import jit_tracing
from tilewise.problem.call import Call, Options, is_captured, present
from tilewise.problem.shapes import argument
from tilewise.rules.rules import captured_name, parse

INPUTS = (
    *("q", "k", "v", "mask", "bias", "sinks", "alibi_slopes", "seed"),
    *("k_new", "v_new", "k_scale", "v_scale"),
)
_BOUNDS = ("q_offset", "k_offset", "q_start", "q_stop", "k_start", "k_stop")
_INDICES = (*_BOUNDS, "cu_seqlens_q", "cu_seqlens_k", "cache_lens", "block_table")
_SCALARS = (*_BOUNDS, "cache_lens")  # the indices that may be one int
_OPTIONS = (
    *("str kind", "str layout", "SymInt left", "SymInt right", "float? scale", "float? softcap"),
    *("float dropout", "bool check_finite", "str? backend"),
)
# These follow an operator's own arguments. The dispatcher leaves out those at their defaults.
_LATER: dict[str, Any] = {
    "bool check_slots=True": True,
    "bool return_max=False": False,
    "bool equal_lengths=False": False,
    "str? rules=None": None,
    "SymInt[] integers=[]": [],
    "float[] floats=[]": [],
    "Tensor[]? captured=None": None,
    # The dispatcher ignores the tensors of an optional list, and only such a list can have a
    # default. This tensor is never read. It is mapped by `vmap` whenever a captured one is, so that
    # the dispatcher still calls the rule for `vmap`.
    "Tensor? witness=None": None,
    "Tensor? key_indices=None": None,
    "int key_block=1": 1,
    "bool broadcast_dropout=False": False,
}
_LISTS = [*_LATER].index("Tensor? key_indices=None")


def signature(own: Sequence[str], written: Sequence[str] = ()) -> str:
    """The schema text for a call and an operator's `own` arguments. It writes to `written`."""
    arrays = (f"Tensor({x}!)? {x}" if x in written else f"Tensor? {x}" for x in INPUTS + _INDICES)
    scalars = (f"SymInt? same_{x}" for x in _SCALARS)
    return ", ".join([*arrays, *scalars, *_OPTIONS, *own, *_LATER])


def flatten(call: Call, *own: Any) -> tuple[Any, ...]:
    """An operator's arguments. An int index stays an int, so that it can be symbolic."""
    options, inputs, tensors, scalars = call.options, call.inputs, {}, {}
    for name, x in call.indices.items():
        if name in _SCALARS and (type(x) is int or isinstance(x, torch.SymInt)):
            scalars[name] = host_index(name, x) if type(x) is int else x
        else:
            tensors[name] = _index_tensor(name, x)
    for name, x in (*inputs.items(), *tensors.items()):
        if x.is_nested or x.layout != torch.strided:
            came = "a nested one; see varlen_attention" if x.is_nested else f"layout {x.layout}"
            raise TypeError(f"{argument(name, options.kind)} must be a dense tensor, got {came}")
    later: list[Any] = [options.check_slots, options.return_max, options.equal_lengths]
    if options.rules is not None:
        later += [options.rules.text]
        typed = list(zip(options.rules.numbers, options.numbers, strict=True))
        later += [[x for type, x in typed if type == wanted] for wanted in ("int", "float")]
        if captured := [x for name, x in inputs.items() if is_captured(name)]:
            later += [captured, torch.stack([x.new_zeros((), dtype=torch.bool) for x in captured])]
    if "key_indices" in inputs or options.broadcast_dropout:
        later += [*_LATER.values()][len(later) : _LISTS]
        later += [inputs.get("key_indices"), options.key_block, options.broadcast_dropout]
    return (
        *[inputs.get(name) for name in INPUTS],
        *[tensors.get(name) for name in _INDICES],
        *[scalars.get(name) for name in _SCALARS],
        *options[: len(_OPTIONS)],
        *own,
        *later,
    )


def unflatten(arguments: Sequence[Any], own: int) -> tuple[Call, list[Any]]:
    """The call, and the operator's `own` arguments."""
    rest = iter(arguments)
    inputs, indices, scalars = (
        present(**{name: next(rest) for name in names}) for names in (INPUTS, _INDICES, _SCALARS)
    )
    options, owns = Options(*[next(rest) for _ in _OPTIONS]), [next(rest) for _ in range(own)]
    later = [next(rest, x) for x in _LATER.values()]
    slots, largest, equal, text, *lists, captured, _ = later[:_LISTS]
    key_indices, key_block, broadcast = later[_LISTS:]
    if key_indices is not None:
        inputs["key_indices"], options = key_indices, options._replace(key_block=key_block)
    options = options._replace(check_slots=slots, return_max=largest, equal_lengths=equal)
    if broadcast:
        options = options._replace(broadcast_dropout=True)
    if text is not None:
        rules, numbers = parse(text), dict(zip(("int", "float"), map(iter, lists), strict=True))
        captured = captured or []
        given = [x.ndim for x in captured], *map(len, lists)
        if given != ([x.ndim for x in rules.arrays], *map(rules.numbers.count, numbers)):
            raise ValueError("the stored text of a rule does not fit its arrays and numbers")
        options = options._replace(
            rules=rules, numbers=tuple(next(numbers[type]) for type in rules.numbers)
        )
        inputs |= {captured_name(place): x for place, x in enumerate(captured)}
    return Call(options, inputs, indices | scalars), owns


def _index_tensor(name: str, x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return x
    if torch.compiler.is_dynamo_compiling():  # the contents are checked when the graph runs
        return torch.as_tensor(x, device="cpu")
    if isinstance(x, (list, tuple)) and any(isinstance(entry, torch.SymInt) for entry in x):
        return torch.tensor(x, device="cpu")  # `torch.export` keeps such entries symbolic
    if isinstance(x, (list, tuple)) and jit_tracing() and any(map(torch.is_tensor, x)):
        # Under `torch.jit.trace` a size is a tensor, and reading it would make it a constant.
        return torch.stack([n if torch.is_tensor(n) else torch.full((), n) for n in x])
    return torch.as_tensor(host_index(name, x), device="cpu")
