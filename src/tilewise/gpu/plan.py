"""The GPU back end for all calls of one structure."""

import operator
from collections.abc import Hashable

import torch

from tilewise.arrays.framework import Eager
from tilewise.gpu.backward import Backward
from tilewise.gpu.chip import Chip, chip_of
from tilewise.gpu.forward import Forward
from tilewise.gpu.geometry import Geometry
from tilewise.gpu.indices import SequenceTable, sequence_table
from tilewise.gpu.kernels.arguments import Outputs, Sources
from tilewise.gpu.launch import ALIGNMENT
from tilewise.gpu.lists import sorted_lists
from tilewise.gpu.rules import captured_of
from tilewise.problem.call import Array, Arrays, Call, Options
from tilewise.problem.record import Record, positions
from tilewise.problem.shapes import Problem, Spec
from tilewise.problem.signature import Signature

MAX_ROWS = 2**31 - 2**10  # of a group's heads together, with room in int32 for a last tile
MAX_BINDINGS = 128  # enough for a scale or a window in each layer; each takes a few KiB

_READ = Sources._fields[: Sources._fields.index("block_table")]  # the inputs, in the kernels' order
_VECTORS = "q", "k", "v", "bias"  # the gradients that are written a vector at a time


class GpuBackend:
    """Binds a call's sizes, strides and scalars to compiled kernels, and launches those.

    The layers of a model repeat those numbers, so the latest bindings are kept.
    """

    def __init__(self, signature: Signature, call: Call, framework: Eager) -> None:
        if signature.first.dtype == "float64":
            raise TypeError(
                "q must hold float32, bfloat16 or float16 on a GPU, got float64, "
                "which only the CPU back end has"
            )
        self._signature, self._framework = signature, framework
        device = call.inputs["q"].device
        self._chip, self._device = chip_of(device), device.index if device.type == "cuda" else -1
        numbers = []
        for entry in signature.entries.values():
            numbers += [*positions(entry.sizes), *positions(entry.strides)]
            numbers += [entry.address] if entry.dtype is None else []  # an int's value
        self._numbers = operator.itemgetter(*numbers)
        self._bindings: dict[Hashable, _Binding] = {}

    def forward(self, call: Call, record: Record, outputs: Arrays) -> None:
        with torch.cuda.device(self._device):
            self._bind(call, record).forward(call, outputs)

    def backward(self, call: Call, record: Record, upstream: Arrays, gradients: Arrays) -> None:
        with torch.cuda.device(self._device):
            self._bind(call, record).backward(call, upstream, gradients)

    def _bind(self, call: Call, record: Record) -> "_Binding":
        options = call.options
        if options.numbers:  # which go with each launch
            options = options._replace(numbers=())
        key = options, self._numbers(record)
        if (binding := self._bindings.get(key)) is None:
            problem = self._problem(options, record)
            if problem.q_len * problem.group > MAX_ROWS:
                raise ValueError(f"q {problem.specs['q'].shape} has too many rows for one KV head")
            table = sequence_table(problem, call, self._framework, self._chip)
            if len(self._bindings) >= MAX_BINDINGS:
                self._bindings.clear()  # unlike an eviction, this is safe among threads
            binding = self._bindings[key] = _Binding(problem, table, self._chip)
        return binding

    def _problem(self, options: Options, record: Record) -> Problem:
        """What `Signature.problem` gives, without checking the shapes again."""
        signature, first = self._signature, self._signature.first
        specs = {
            name: Spec(tuple(record[entry.sizes]), entry.dtype or "int64")
            for name, entry in signature.entries.items()
        }
        batch = tuple([record[at] for at in signature.batch])
        q_heads, kv_heads, q_len, k_len, _, page_size, _ = [record[at] for at in signature.sizes]
        sizes = q_heads, kv_heads, q_len, k_len, first.head_size, first.value_size
        return Problem(options, specs, first.axes, batch, *sizes, first.page_size and page_size)


class _Binding:
    """The launches of one problem, for each alignment and each choice of results."""

    def __init__(self, problem: Problem, table: SequenceTable, chip: Chip) -> None:
        self._problem, self._table, self._chip = problem, table, chip
        self._forwards: dict[Hashable, Forward] = {}
        self._backwards: dict[Hashable, Backward] = {}

    def forward(self, call: Call, named: Arrays) -> None:
        sources, outputs, inputs = self._sources(call), Outputs(**named), call.inputs
        new = None
        if "k_new" in inputs:
            new = tuple([inputs[name] for name in ("k_new", "v_new") if name in inputs])
        aligned = _alignment(sources, outputs.out, outputs.unrounded)
        pages = None if sources.block_table is None else sources.block_table.stride()
        key = aligned, pages, *named
        if (launches := self._forwards.get(key)) is None:
            geometry = self._geometry(sources, aligned[0])
            launches = self._forwards[key] = Forward(geometry, sources, new, outputs)
        launches(sources, new, outputs)

    def backward(self, call: Call, upstream: Arrays, gradients: Arrays) -> None:
        sources, d_out, d_lse = self._sources(call), upstream["d_out"], upstream.get("d_lse")
        saved = Outputs(None, None, *[upstream[name] for name in Outputs._fields[2:5]])
        aligned = _alignment(sources, saved.unrounded, d_out, *map(gradients.get, _VECTORS))
        dtypes = [x if x is None else x.dtype for x in (saved.unrounded, d_out, d_lse)]
        key = aligned, d_out.stride(), *dtypes, *[(name, x.dtype) for name, x in gradients.items()]
        if key not in self._backwards:
            self._backwards[key] = Backward(self._geometry(sources, aligned[0]), sources, d_out)
        self._backwards[key](sources, saved, d_out, d_lse, gradients)

    def _sources(self, call: Call) -> Sources:
        q, k, v, *others = map(call.inputs.get, _READ)
        captured = call.options.rules and captured_of(call, self._chip)
        k, v = _as_codes(k), _as_codes(v)
        lists = call.inputs.get("key_indices")
        lists = lists if lists is None else sorted_lists(self._problem, lists)
        return Sources._make((q, k, v, *others, *self._table(call), None, captured, lists, None))

    def _geometry(self, sources: Sources, aligned: bool) -> Geometry:
        return Geometry(self._problem, sources, self._table.common, self._chip, aligned)


def _as_codes(x: Array) -> Array:
    """The kernels read float8 as bytes."""
    return x.view(torch.uint8) if x.dtype is torch.float8_e4m3fn else x


def _alignment(sources: Sources, *others: torch.Tensor | None) -> tuple[bool, ...]:
    """Of q, k, v and the `others` together, of the mask, and of the bias."""
    q, k, v, mask, bias = sources[:5]
    addresses = q.data_ptr() | k.data_ptr() | v.data_ptr()
    for x in others:
        if x is not None:
            addresses |= x.data_ptr()
    return (
        addresses % ALIGNMENT == 0,
        mask is None or mask.data_ptr() % ALIGNMENT == 0,
        bias is None or bias.data_ptr() % ALIGNMENT == 0,
    )
