"""Traced scalars and vectors. A Python number or a scalar beside a vector is spread over it."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from tilewise.cpu.simd.program import program


class Type(NamedTuple):
    kind: Literal["float", "int", "uint"]
    bits: int
    lanes: int = 0  # 0 for a scalar

    @functools.cache  # noqa: B019 (there are few types)
    def __str__(self) -> str:
        floats = {16: "half", 32: "float", 64: "double"}
        element = floats[self.bits] if self.kind == "float" else f"i{self.bits}"
        return f"<{self.lanes} x {element}>" if self.lanes else element

    @functools.cache  # noqa: B019
    def times(self, lanes: int) -> "Type":
        return Type(self.kind, self.bits, lanes)

    @property
    def suffix(self) -> str:
        """As in the name of an overloaded intrinsic."""
        element = f"{'f' if self.kind == 'float' else 'i'}{self.bits}"
        return f"v{self.lanes}{element}" if self.lanes else element


BOOL, U8, U16, U32, U64 = (Type("uint", bits) for bits in (1, 8, 16, 32, 64))
I8, I16, I32, I64 = (Type("int", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type("float", bits) for bits in (16, 32, 64))


def _operator(
    on_float: str, on_int: str, on_uint: str, swap: bool = False
) -> Callable[["Value", "Number"], "Value"]:
    instructions = {"float": on_float, "int": on_int, "uint": on_uint}

    def method(self: "Value", other: "Number") -> "Value":
        a, b = unify(other, self) if swap else unify(self, other)
        instruction = instructions[a.type.kind]
        result = BOOL.times(a.type.lanes) if "cmp" in instruction else a.type
        return compute(result, f"{instruction} {a}, {b.name}")

    return method


class Value:
    """`//` and `%` are for operands that are not negative."""

    __slots__ = ("name", "type")

    def __init__(self, type: Type, name: str) -> None:
        self.type, self.name = type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth while tracing; use `when` or `where`")

    __add__ = __radd__ = _operator("fadd", "add", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul", "mul")
    __sub__ = _operator("fsub", "sub", "sub")
    __rsub__ = _operator("fsub", "sub", "sub", swap=True)
    __truediv__ = _operator("fdiv", "", "")
    __rtruediv__ = _operator("fdiv", "", "", swap=True)
    __floordiv__ = _operator("", "udiv", "udiv")
    __rfloordiv__ = _operator("", "udiv", "udiv", swap=True)
    __mod__ = _operator("", "urem", "urem")
    __and__ = __rand__ = _operator("", "and", "and")
    __or__ = __ror__ = _operator("", "or", "or")
    __xor__ = _operator("", "xor", "xor")
    __lshift__ = _operator("", "shl", "shl")
    __rlshift__ = _operator("", "shl", "shl", swap=True)
    __rshift__ = _operator("", "ashr", "lshr")
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge")
    __eq__ = _operator("fcmp oeq", "icmp eq", "icmp eq")  # type: ignore[assignment]
    __ne__ = _operator("fcmp une", "icmp ne", "icmp ne")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return compute(self.type, f"fneg {self}") if self.type.kind == "float" else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return intrinsic(f"fabs.{self.type.suffix}", self.type, self)

    def __getitem__(self, lane: "int | Value") -> "Value":
        return compute(self.type.times(0), f"extractelement {self}, {constant(I64, lane)}")

    def to(self, element: Type) -> "Value":
        """Convert each lane's value."""
        old, new = self.type, element.times(self.type.lanes)
        if str(old) == str(new):
            return Value(new, self.name)
        if old.kind == new.kind == "float":
            instruction = "fpext" if new.bits > old.bits else "fptrunc"
        elif new.kind == "float":
            instruction = "sitofp" if old.kind == "int" else "uitofp"
        elif old.kind == "float":
            instruction = "fptosi"
        else:
            widen = "sext" if old.kind == "int" else "zext"
            instruction = widen if new.bits > old.bits else "trunc"
        return compute(new, f"{instruction} {self} to {new}")

    def view(self, element: Type) -> "Value":
        """The same bits as lanes of another type."""
        new = element.times(self.type.lanes * self.type.bits // element.bits)
        return compute(new, f"bitcast {self} to {new}")

    def spread(self, lanes: int) -> "Value":
        """A scalar in every lane."""
        if self.type.lanes == lanes:
            return self
        single = compute(self.type.times(1), f"bitcast {self} to {self.type.times(1)}")
        return shuffle(single, single, [0] * lanes)


Number = Value | int | float


def compute(type: Type, expression: str) -> Value:
    return Value(type, program().define(str(type), expression))


def constant(type: Type, number: Number) -> Value:
    if isinstance(number, Value):
        assert number.type[:2] == type[:2], f"{number.type} where {type} is needed"
        return number.spread(type.lanes)
    if type.kind == "float":
        rounded = struct.unpack("f", struct.pack("f", number))[0] if type.bits == 32 else number
        text = "0x" + struct.pack(">d", rounded).hex()
    else:
        half = 2 ** (type.bits - 1)
        text = str((int(number) + half) % (2 * half) - half)
    return Value(type, f"splat ({type.times(0)} {text})" if type.lanes else text)


def vector(element: Type, numbers: Sequence[int]) -> Value:
    return Value(element.times(len(numbers)), _vector_text(element, *numbers))


@functools.cache
def _vector_text(element: Type, *numbers: int) -> str:
    return f"<{', '.join(str(constant(element, number)) for number in numbers)}>"


def unify(*numbers: Number, lanes: int = 0) -> list[Value]:
    """The numbers in one type; int64 if none is traced."""
    types = [number.type for number in numbers if isinstance(number, Value)] or [I64]
    type = types[0].times(max(lanes, *(type.lanes for type in types)))
    return [constant(type, number) for number in numbers]


def intrinsic(name: str, result: Type, *arguments: Any) -> Value:
    return compute(result, f"call {result} @llvm.{name}({', '.join(map(str, arguments))})")


def shuffle(a: Value, b: Value, lanes: Sequence[int]) -> Value:
    """Pick lanes of `a` followed by `b`."""
    return compute(a.type.times(len(lanes)), f"shufflevector {a}, {b}, {vector(I32, lanes)}")


def where(condition: Value, yes: Number, no: Number) -> Value:
    a, b = unify(yes, no, lanes=condition.type.lanes)
    return compute(a.type, f"select {condition}, {a}, {b}")


def maximum(a: Number, b: Number) -> Value:
    """`b` if either is NaN, which is one instruction on x86."""
    a, b = unify(a, b)
    return where(a > b, a, b)


def minimum(a: Number, b: Number) -> Value:
    a, b = unify(a, b)
    return where(a < b, a, b)


def fma(a: Number, b: Number, c: Number) -> Value:
    """a * b + c, fused where the target can."""
    operands = unify(a, b, c)
    return intrinsic(f"fmuladd.{operands[0].type.suffix}", operands[0].type, *operands)


def ceil_div(n: Any, step: Any) -> Any:
    """For Python, NumPy and traced integers alike."""
    return (n + (step - 1)) // step


def round_up(n: Any, step: Any) -> Any:
    return ceil_div(n, step) * step
