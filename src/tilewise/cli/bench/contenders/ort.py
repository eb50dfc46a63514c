"""onnxruntime's `MultiHeadAttention` and `GroupQueryAttention`, on bound buffers."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tilewise.cli.bench.arrays import Array, Attend, Put
from tilewise.cli.bench.contenders.contender import Contender, SingleCall
from tilewise.cli.bench.frameworks import NumPy
from tilewise.cli.bench.inputs import Inputs
from tilewise.cli.bench.workload import Workload

COLUMN = "onnxruntime"

Feeds = dict[str, Array]
Node = tuple[str, Feeds, dict[str, Any]]  # operator, inputs in order (None: unused), attributes


def contenders(w: Workload) -> Iterator[Contender]:
    if w.train or w.dtype not in ("float32", "float16"):  # it has no such kernels for a CPU
        return
    w = w.eased("bhsd" if w.layout in ("bshd", "fused") else None)
    if w.latent:  # it takes no view, so the whole rows serve as values
        w = replace(w, dim_v=None)
    if w.mask == "documents":
        w = w.documents_packed()
    form = partial(SingleCall, COLUMN, framework=NumPy(), isolated=True)
    refused_as_batch = w.layout == "packed" or (w.batch > 1 and 1 < w.rows < w.keys)
    if refused_as_batch or w.mask == "keys":
        yield form("loop over sequences", w, partial(_build, batched=False))
    if not refused_as_batch:
        yield form("one call", w, _build)
    if w.cached and w.rows == 1 and not w.shortest:
        folded = replace(w, heads=(w.heads[1],) * 2, queries=w.group, causal=False)
        yield form("groups folded into rows", folded, _build)


def _build(inputs: Inputs, put: Put, batched: bool = True) -> Attend:
    w, qkv = inputs.workload, [inputs.operands[name] for name in "qkv"]
    if w.layout == "packed":
        out = np.zeros(inputs.out_shape, w.dtype)
        pieces = [
            [p[None].swapaxes(1, 2) for p in np.split(x, w.cu_seqlens[1:-1])] for x in (*qkv, out)
        ]
    else:
        out = np.zeros((w.batch, w.rows, w.heads[0], w.value_dim), w.dtype).swapaxes(1, 2)
        pieces = [np.split(x, 1 if batched else w.batch) for x in (*qkv, out)]
        if w.mask == "keys" and not batched:  # each call then takes only its own keys
            pieces[1:3] = (
                [x[:, :, :n] for x, n in zip(p, w.k_lens, strict=True)] for p in pieces[1:3]
            )
    node = _grouped if w.causal and w.value_dim == w.dim else _multi_head
    lengths = np.split(w.k_lens.astype(np.int32), len(pieces[0]))
    runs = [
        _bind(node(inputs, q, k, v, k_lens), _tokens(part), w.threads)
        for q, k, v, part, k_lens in zip(*pieces, lengths, strict=True)
    ]

    def attend(*_: Array, **__: Array) -> Array:
        for run in runs:
            run()
        return out

    return attend


def _tokens(x: Array) -> Array:
    """(batch, heads, length, size) as (batch, length, heads * size); a view if memory allows."""
    return np.ascontiguousarray(x.swapaxes(1, 2)).reshape(x.shape[0], x.shape[2], -1)


def _multi_head(inputs: Inputs, q: Array, k: Array, v: Array, k_lens: Array) -> Node:
    w = inputs.workload
    feeds = {
        "query": _tokens(q),
        "key": k if w.cached else _tokens(k),
        "value": v if w.cached else _tokens(v),
        "projection_bias": None,
        "key_lengths": k_lens if (k_lens < k.shape[2]).any() and w.mask == "keys" else None,
        "attention_bias": inputs.operands.get("bias"),
    }
    return "MultiHeadAttention", feeds, {"num_heads": w.heads[0], "unidirectional": int(w.causal)}


def _grouped(inputs: Inputs, q: Array, k: Array, v: Array, k_lens: Array) -> Node:
    w = inputs.workload

    def newest(x: Array) -> Array:  # the operator appends these over the same values
        return _tokens(np.stack([x[b, :, n - q.shape[2] : n] for b, n in enumerate(k_lens)]))

    feeds = {
        "query": _tokens(q),
        "key": newest(k),
        "value": newest(v),
        "past_key": np.ascontiguousarray(k),
        "past_value": np.ascontiguousarray(v),
        "last_keys": k_lens - 1,
        "longest": np.array([k_lens.max()]),
    }
    attributes = {
        "num_heads": w.heads[0],
        "kv_num_heads": w.heads[1],
        "local_window_size": w.window or -1,
    }
    return "GroupQueryAttention", feeds, attributes


def _bind(node: Node, out: Array, threads: int) -> Attend:
    """A call that runs a one-node graph and writes to `out`."""
    from onnx import helper

    operator, slots, attributes = node
    feeds = {name: x for name, x in slots.items() if x is not None}
    results = {"out": out} | {f"new_{name}": x for name, x in feeds.items() if "past" in name}

    def declared(arrays: Feeds) -> list[Any]:
        kinds = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in arrays.items()}
        return [helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()]

    names = [name if name in feeds else "" for name in slots]
    only = helper.make_node(operator, names, [*results], domain="com.microsoft", **attributes)
    graph = helper.make_graph([only], operator, declared(feeds), declared(results))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    session = _session(model.SerializeToString(), threads)
    binding = session.io_binding()
    for bind, arrays in ((binding.bind_input, feeds), (binding.bind_output, results)):
        for name, x in arrays.items():
            bind(name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    binding.arrays = feeds, results  # the binding holds only their addresses
    return partial(session.run_with_iobinding, binding)


@lru_cache(maxsize=2)  # the calls of one turn share a session, and so a thread pool
def _session(model: bytes, threads: int) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # a failure is raised too, and shown under the table
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
