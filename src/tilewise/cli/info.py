"""`tilewise info`: what a bug report needs."""

import os
import platform
from argparse import ArgumentParser, Namespace
from importlib import import_module, metadata
from importlib.util import find_spec

import llvmlite.binding as llvm
from tabulate import tabulate

import tilewise
from tilewise.cpu.simd.targets import current_target

PACKAGES = ("numpy", "llvmlite", "ml_dtypes", "torch", "triton", "jax", "transformers")
VARIABLES = ("TILEWISE_TARGET", "OMP_NUM_THREADS", "TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES")


def add_arguments(parser: ArgumentParser) -> None:
    """The command has no options."""


def run(args: Namespace) -> int:
    target = current_target()
    facts = {
        "tilewise": tilewise.__version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        **{name: _version(name) for name in PACKAGES},
        "LLVM": ".".join(map(str, llvm.llvm_version_info)),
        "CPU": f"{llvm.get_host_cpu_name()}, {os.cpu_count()} cores",
        "target": f"{target.name} ({' '.join(target.features) or 'no extensions'})",
        "threads": tilewise.get_num_threads(),
        "GPU": _gpus(),
        **{name: os.environ[name] for name in VARIABLES if name in os.environ},
    }
    print(tabulate(facts.items(), tablefmt="plain", disable_numparse=True))
    return 0


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _gpus() -> str:
    if not find_spec("torch"):
        return "unknown without torch"
    torch = import_module("torch")
    chips = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    names = [f"{chip.name} (sm_{chip.major}{chip.minor})" for chip in chips]
    return f"{', '.join(names)}; CUDA {torch.version.cuda}" if names else "none"
