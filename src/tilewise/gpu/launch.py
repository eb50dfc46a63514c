"""A compiled kernel bound to the numbers of one problem, so that a call only launches it.

Triton's own launcher compiles anew whenever an integer becomes 1 or a multiple of 16, and looks at
every argument on every call. Here the compiler is told only what the host marks: `Long` and
`multiple` integers, and the names of aligned arrays.
"""

import functools
import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime.jit import mangle_type

from tilewise.gpu.assembler import is_miscompiled
from tilewise.gpu.chip import Chip
from tilewise.gpu.kernels.arguments import Params

ALIGNMENT = 16  # bytes: the widest load, and the only one that is asynchronous past L1
TENSOR_MEMORY = 512  # columns, on the chips that have any

Path = tuple[int, ...]
_NO_HOOKS = None, None, None  # Triton's, for its profiler, which cost as much as the launch
_lock = threading.Lock()  # Triton's own loading of a kernel is not safe among threads
_found: dict[Hashable, Any] = {}


class Long(int):
    """An integer that a kernel gets in 64 bits. A plain one has 32."""

    divisor = 1


@functools.cache
def multiple(kind: type[int], divisor: int) -> type[int]:
    """A kind of integer that the compiler may assume to be a multiple of `divisor`."""
    return type("Multiple", (kind,), {"divisor": divisor})


class Descriptor(TensorDescriptor):  # type: ignore[misc]
    """Describes an array to TMA. Its maker checks the array once, and not for every launch."""

    def __post_init__(self) -> None:
        pass


_SCALARS = frozenset((type(None), int, Long, float))


class LaunchSpec(NamedTuple):
    """A launch without its arrays, which are the kernel's first arguments."""

    kernel: Any
    grid: tuple[int, int, int]
    fixed: tuple[Any, ...]
    warps: int = 4
    aligned: frozenset[str] = frozenset()  # the names of the arrays that begin on `ALIGNMENT`


class Launch:
    def __init__(self, spec: LaunchSpec, arrays: tuple[Any, ...], chip: Chip) -> None:
        """`arrays` are examples: later ones have the same dtypes, and None in the same places."""
        self.spec, self._chip = spec, chip
        self.compiled: Any = None if chip.interpreted else _find(spec, arrays, chip)
        self._loaded: tuple[Any, Any] | None = None

    @property
    def usable(self) -> bool:
        """Whether the kernel fits the chip and was assembled correctly. If not, try other tiles."""
        return self.compiled is None or _is_usable(self.compiled, self._chip)

    def __call__(self, *arrays: Any) -> None:
        """Launch on the current stream of the chip, which must be the current device."""
        kernel, grid, fixed, *_ = self.spec
        if 0 in grid:
            return
        if self.compiled is None:
            kernel[grid](*arrays, *fixed)
        else:
            if self._loaded is None:
                with _lock:
                    self._loaded = self.compiled.run, self.compiled.function
            run, function = self._loaded
            stream = triton.runtime.driver.active.get_current_stream(self._chip.device)
            run(*grid, stream, function, self.compiled.packed_metadata, *_NO_HOOKS, *arrays, *fixed)


@functools.cache
def _is_usable(compiled: Any, chip: Chip) -> bool:
    needs = compiled.metadata
    fits = needs.shared <= chip.shared and (needs.tmem_size or 0) <= TENSOR_MEMORY
    return fits and not is_miscompiled(compiled)


def _find(spec: LaunchSpec, arrays: tuple[Any, ...], chip: Chip) -> Any:
    """The compiled kernel, by a key that is much cheaper to make than its signature."""
    arguments, count = arrays + spec.fixed, _run_time_count(spec.kernel)
    key = spec.kernel, spec.warps, spec.aligned, chip, _kinds(arguments[:count]), arguments[count:]
    if (compiled := _found.get(key)) is None:
        compiled = _found[key] = _compile_for(spec, arrays, chip)
    return compiled


@functools.cache
def _run_time_count(kernel: Any) -> int:
    """A kernel's constants are its last parameters."""
    return sum(not parameter.is_constexpr for parameter in kernel.params)


def _kinds(arguments: tuple[Any, ...]) -> tuple[Hashable, ...]:
    """Equal only for arguments that have the same types in a kernel's signature."""
    kinds: list[Any] = []
    for x in arguments:
        kind = type(x)
        if kind in _SCALARS:
            kinds.append(kind)
        elif kind is torch.Tensor:
            kinds.append(x.dtype)
        elif kind is Params:  # Within its tuples, only the rank and the strides' types vary.
            rows = [strides and type(strides.row) for strides in x.strides]
            kinds.append((len(x.batch), *map(type, x), *rows))
        elif isinstance(x, tuple):
            kinds.append(_kinds(x))
        elif kind is Descriptor:
            kinds.append((x.base.dtype, *x.block_shape))
        else:
            kinds.append(getattr(x, "dtype", kind))
    return tuple(kinds)


def _compile_for(spec: LaunchSpec, arrays: tuple[Any, ...], chip: Chip) -> Any:
    constants: list[tuple[Path, Any]] = []
    divisors: list[tuple[Path, int]] = []

    def type_of(x: Any, name: str, path: Path, constant: bool) -> Any:
        if isinstance(x, tuple):
            names = getattr(x, "_fields", [name] * len(x))
            types = [type_of(item, names[n], (*path, n), constant) for n, item in enumerate(x)]
            return type(x)(*types) if hasattr(x, "_fields") else tuple(types)
        if constant or x is None:
            constants.append((path, x))
            return "constexpr"
        if isinstance(x, float):
            return "fp32"
        if isinstance(x, int):
            if (divisor := getattr(x, "divisor", 1)) > 1:
                divisors.append((path, divisor))
            return "i64" if isinstance(x, Long) else "i32"
        if isinstance(x, torch.Tensor) and name in spec.aligned:
            divisors.append((path, ALIGNMENT))
        return mangle_type(x)

    types = tuple(
        type_of(x, parameter.name, (parameter.num,), parameter.is_constexpr)
        for parameter, x in zip(spec.kernel.params, arrays + spec.fixed, strict=True)
    )
    with _lock:
        return _compile(spec.kernel, types, tuple(constants), tuple(divisors), spec.warps, chip)


@functools.cache
def _compile(
    kernel: Any,
    types: tuple[Any, ...],
    constants: tuple[tuple[Path, Any], ...],
    divisors: tuple[tuple[Path, int], ...],
    warps: int,
    chip: Chip,
) -> Any:
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(
        kernel,
        dict(zip(kernel.arg_names, types, strict=True)),
        dict(constants),
        {path: [["tt.divisibility", divisor]] for path, divisor in divisors},
    )
    # A fused product is not rounded, so the backward pass could rebuild a score with other bits.
    options = {"num_warps": warps, "enable_fp_fusion": False}
    return triton.compile(source, GPUTarget("cuda", chip.capability, 32), options)
