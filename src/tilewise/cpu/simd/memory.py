"""Traced pointers. No access assumes alignment or touches a byte outside the lanes asked for."""

from dataclasses import dataclass

from tilewise.cpu.simd.control import call, repeat_while
from tilewise.cpu.simd.lanes import lane_numbers, resize, with_lane
from tilewise.cpu.simd.program import ZERO_BYTES, ZEROS, program
from tilewise.cpu.simd.values import (
    I32,
    I64,
    Number,
    Type,
    Value,
    compute,
    constant,
    intrinsic,
)

CACHE_LINE = 64
Index = Value | int


@dataclass(frozen=True)
class Pointer:
    name: str
    element: Type

    @staticmethod
    def at(address: Value, element: Type) -> "Pointer":
        return Pointer(program().define("ptr", f"inttoptr {address} to ptr"), element)

    @property
    def address(self) -> Value:
        return compute(I64, f"ptrtoint ptr {self.name} to i64")

    def view(self, element: Type) -> "Pointer":
        return Pointer(self.name, element)

    def __add__(self, count: Index) -> "Pointer":
        if isinstance(count, int) and count == 0:
            return self
        step = f"getelementptr {self.element}, ptr {self.name}, {constant(I64, count)}"
        return Pointer(program().define("ptr", step), self.element)

    def __getitem__(self, index: Index) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Index, number: Number) -> None:
        lanes = number.type.lanes if isinstance(number, Value) else 0
        (self + index).store(constant(self.element.times(lanes), number))

    def load(self, lanes: int = 0, count: Index | None = None, volatile: bool = False) -> Value:
        """A scalar or a vector. With `count`, only so many lanes are read and the rest are 0."""
        type = self.element.times(lanes)
        if isinstance(count, Value):
            return intrinsic(
                f"masked.load.{type.suffix}.p0",
                type,
                *(f"ptr {self.name}", "i32 1", _first(count, lanes), constant(type, 0)),
            )
        if count is not None and count < lanes:
            return resize(self.load(count), lanes)
        return compute(type, f"load {'volatile ' * volatile}{type}, ptr {self.name}, align 1")

    def load_constant(self) -> Value:
        """A scalar that does not change while the kernel runs."""
        return compute(self.element, f"load {self.element}, ptr {self.name}, !invariant.load !0")

    def store(self, value: Value, count: Index | None = None) -> None:
        assert value.type.bits == self.element.bits
        if isinstance(count, Value):
            arguments = f"{value}, ptr {self.name}, i32 1, {_first(count, value.type.lanes)}"
            program().emit(f"call void @llvm.masked.store.{value.type.suffix}.p0({arguments})")
        else:
            stored = value if count is None else resize(value, count)
            program().emit(f"store {stored}, ptr {self.name}, align 1")

    def prefetch(self, level: int) -> None:
        """Ask for this line in cache `level`. Any address is safe."""
        arguments = f"ptr {self.name}, i32 0, i32 {4 - level}, i32 1"
        program().emit(f"call void @llvm.prefetch.p0({arguments})")

    def increment(self, step: Index = 1) -> Value:
        """Add atomically, and return the value before."""
        return compute(I64, f"atomicrmw add ptr {self.name}, {constant(I64, step)} acq_rel")

    def peek(self) -> Value:
        """Load what another thread may be changing."""
        return compute(I64, f"load atomic i64, ptr {self.name} acquire, align 8")

    def publish(self, number: Index) -> None:
        """Store after all of this thread's earlier writes."""
        program().emit(f"store atomic {constant(I64, number)}, ptr {self.name} release, align 8")

    def await_at_least(self, number: Index, yield_function: Value) -> None:
        """Wait until another thread has published `number` or more.

        `yield_function` is the address of a function that offers the core to that thread.
        """
        with repeat_while(lambda: self.peek() < number):
            call(yield_function)


def gather(addresses: Value, element: Type, count: Index | None = None) -> Value:
    """A lane from each address. With `count`, only so many are read and the rest are 0."""
    if not addresses.type.lanes:
        return Pointer.at(addresses, element).load()
    type = element.times(addresses.type.lanes)
    name = f"masked.gather.{type.suffix}.v{type.lanes}p0"
    return intrinsic(name, type, _places(addresses, count), constant(type, 0))


def gather_from(address: Value, offsets: Value, element: Type) -> Value:
    """A lane from each of some int32 offsets, in bytes. Before AVX-512, plain loads are faster."""
    if program().target.has("avx512f"):
        return gather(address + offsets.to(I64), element)
    x = constant(element.times(offsets.type.lanes), 0)
    for lane in range(offsets.type.lanes):
        x = with_lane(x, lane, Pointer.at(address + offsets[lane].to(I64), element).load())
    return x


def scatter(addresses: Value, x: Value, count: Index | None = None) -> None:
    name = f"masked.scatter.{x.type.suffix}.v{x.type.lanes}p0"
    program().emit(f"call void @llvm.{name}({x}, {_places(addresses, count)})")


def zeros(size: int) -> Pointer:
    """`size` read-only bytes of zeros."""
    assert size <= ZERO_BYTES
    return Pointer(f"@{ZEROS}", Type("uint", 8))


def _places(addresses: Value, count: Index | None) -> str:
    """The pointers, alignment and mask of a gather or scatter."""
    lanes = addresses.type.lanes
    pointers = f"<{lanes} x ptr>"
    name = program().define(pointers, f"inttoptr {addresses} to {pointers}")
    return f"{pointers} {name}, i32 1, {_first(lanes if count is None else count, lanes)}"


def _first(count: Index, lanes: int) -> Value:
    return lane_numbers(I32, lanes) < constant(I64, count).to(I32)
