"""Compiles the kernels of a call for a chip that is not there, and reads the machine code.

Triton cannot both interpret and compile in one process, so the tests run this as a program:
`python -m tests.gpu.offline CAPABILITY:CALL ...` prints a line of JSON for each kernel. A call is
a name in `CALLS`, or a pass, a dtype and two head sizes, as in `90:train/float32/64/32`.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import pairwise
from unittest import mock

import torch
import triton

import tilewise
from tilewise.gpu.assembler import unset_reads
from tilewise.gpu.chip import Chip
from tilewise.gpu.launch import Launch

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def dense(size, dtype=torch.bfloat16, train=False, value_size=None, **options):
    def call():
        sizes = size, size, value_size or size
        q, k, v = (torch.empty(2, 4, 1024, n, dtype=dtype, requires_grad=train) for n in sizes)
        out = tilewise.attention(q, k, v, causal=True, backend="triton", **options)
        if train:
            out.backward(torch.empty_like(out))

    return call


def packed(size):
    def call():
        q, k, v = (torch.empty(1024, 4, size).bfloat16().requires_grad_() for _ in "qkv")
        out = tilewise.varlen_attention(q, k, v, [0, 100, 1024], causal=True, backend="triton")
        out.backward(torch.empty_like(out))

    return call


def decode(size, queries=1, storage=torch.bfloat16, page_size=None, scale=None):
    def call():
        q, new = (torch.empty(2, heads, queries, size).bfloat16() for heads in (8, 2))
        shape = (64, 2, page_size, size) if page_size else (2, 2, 4096, size)
        options = {"k_new": new, "v_new": new, "backend": "triton"}
        if page_size:
            options["block_table"] = torch.arange(64).view(2, 32)
        if storage.itemsize == 1:
            options |= dict.fromkeys(("k_scale", "v_scale"), scale or torch.empty(shape[:-1]))
        cache = torch.empty(shape, dtype=storage)
        tilewise.cached_attention(q, cache, cache, [100, 200], **options)

    return call


def ruled(size, queries=1024, train=True):
    """Documents, a relative table and a learned scale."""

    def call():
        q, k = (torch.empty(2, 4, n, size).bfloat16() for n in (queries, 1024))
        table, gain, document = torch.empty(4, 255), torch.empty(()), torch.arange(1024) // 200
        for x in q, k, table, gain:
            x.requires_grad_(train)
        out, _ = tilewise.attention(
            *(q, k, k),
            causal=True,
            mask_mod=lambda b, h, i, j: document[i] == document[j],
            score_mod=lambda s, b, h, i, j: gain * s + table[h, (j - i).clip(-127, 127) + 127],
            return_max=True,
            backend="triton",
        )
        if train:
            out.backward(torch.empty_like(out))

    return call


def listed(size, block, queries=256, train=True, value_size=None, **options):
    """Lists of 1,024 keys, each for 16 heads."""

    def call():
        q, k = (torch.empty(2, h, n, size).bfloat16() for h, n in ((32, queries), (2, 8192)))
        q, k = q.requires_grad_(train), k.requires_grad_(train)
        lists = {
            "key_indices": torch.zeros(2, 2, queries, 1024 // block).long(),
            "key_block": block,
        }
        v = k[..., : value_size or size]
        out = tilewise.attention(q, k, v, causal=True, backend="triton", **lists, **options)
        if train:
            out.backward(torch.empty_like(out))

    return call


CALLS = {
    **{f"forward-{size}": dense(size) for size in (64, 128, 256)},
    **{f"train-{size}": dense(size, train=True) for size in (64, 96, 128, 256)},
    **{f"decode-{size}": decode(size) for size in (64, 128, 256)},
    "latent": dense(192, torch.float16, value_size=128),
    "packed": packed(128),
    "draft": decode(128, queries=8),
    "long-draft": decode(256, queries=16),
    "paged-float8": decode(128, storage=torch.float8_e4m3fn, page_size=16),
    "int8": decode(64, storage=torch.int8, scale=0.1),
    "bias": dense(128, train=True, bias=torch.empty(4, 1024, 1024).bfloat16().requires_grad_()),
    "mask": dense(64, train=True, mask=torch.empty(1024, 1024, dtype=torch.bool)),
    "options": dense(
        64,
        train=True,
        softcap=30.0,
        dropout=0.1,
        sinks=torch.empty(4, requires_grad=True),
        alibi_slopes=torch.empty(4, requires_grad=True),
    ),
    "float32": dense(128, torch.float32, train=True),
    "float32-forward": dense(128, torch.float32),
    "rules": ruled(64),
    "rules-decode": ruled(128, queries=1, train=False),
    "listed-keys": listed(128, 1),
    "listed-blocks": listed(128, 64),
    "listed-bias": listed(64, 16, bias=torch.empty(32, 1, 8192, requires_grad=True)),
    "listed-latent": listed(576, 1, queries=1, train=False, value_size=512),
    "wide": dense(576, value_size=512, train=True),
}


def named(name):
    if name in CALLS:
        return CALLS[name]
    kind, dtype, size, value_size = name.split("/")
    return dense(int(size), getattr(torch, dtype), kind == "train", int(value_size))


def run(capability, call, launch):
    """Run `call` for such a chip, with `launch` in the place of each launch."""
    chip = Chip(0, capability, 100, SHARED_KIB[capability] << 10, 40 << 20)
    with (
        mock.patch("tilewise.gpu.plan.chip_of", return_value=chip),
        mock.patch.object(Launch, "__call__", launch),
        mock.patch("tilewise.arrays.plans._plans", {}),
        mock.patch("tilewise.gpu.hopper.LEAST_WORK", 0),
    ):
        call()


def kernels(capability, call):
    """The compiled kernels that `call` would launch."""
    launched = []
    run(capability, call, lambda self, *_: launched.append(self.compiled))
    return list(dict.fromkeys(launched))


def dump(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def unguarded_arrivals(ptx):
    """Releases of a slot that no barrier among the warps of its group parts from their products."""
    events = re.findall(r"wgmma\.wait_group|bar(?:rier)?\.sync|mbarrier\.arrive\.shared", ptx)
    return sum(a.startswith("wgmma") and b.startswith("mbar") for a, b in pairwise(events))


def report(kernel):
    usage = dict(re.findall(r"(REG|STACK):(\d+)", dump(kernel, "-res-usage")))
    products = re.findall(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", kernel.asm["ptx"])
    return {
        "kernel": kernel.name,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]),
        "shared": kernel.metadata.shared,
        "products": sorted(set(products)),
        "unguarded": unguarded_arrivals(kernel.asm["ptx"]),
        "unset": unset_reads(dump(kernel, "-sass")) if "wgmma.mma_async" in products else [],
        "asynchronous": "cp.async" in kernel.asm["ptx"],
    }


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        capability, name = argument.split(":")
        for kernel in kernels(int(capability), named(name)):
            print(json.dumps({"call": argument} | report(kernel)), flush=True)
