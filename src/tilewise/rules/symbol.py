"""`Symbol` is the placeholder that a rule is called with, and `Recorder` notes its operations."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from tilewise.rules import lines, tape
from tilewise.rules.functions import EXPONENTS, FUNCTIONS
from tilewise.rules.rules import MAX_NODES, too_large

INPUTS = ("score", "b", "h", "q_idx", "kv_idx")
BRANCH = (
    "a rule cannot branch on its arguments. For `if`, write where(condition, x, y); for `and`, "
    "`or` and `not`, write &, | and ~; for min and max, write minimum and maximum; and for "
    "a < b < c, write (a < b) & (b < c)"
)
PLAIN_INDEX = (
    "NumPy arrays and Python lists cannot be indexed with a rule's arguments, nor made from "
    "them. For array[i, j], write tilewise.lookup(array, i, j)"
)
PYTHON_NUMBER = (
    "a rule's arguments cannot become Python numbers. Use the framework's functions in place of "
    "math's, and .astype() or .to() in place of int() and float()"
)
SLICE = "a rule cannot slice with its arguments; slice the array outside the rule"

_INPUT_STEPS = tuple(("input", name) for name in INPUTS)
_NUMBERS = {"int": "int", "float": "float", "SymInt": "int", "SymFloat": "float"}
_POWERS = ("pow", "power", "float_power")
# Under `torch.export`, operators arrive as the functions of Python's `operator` module.
_OPERATORS = (
    *("and_", "or_", "iand", "ior", "ixor", "ilshift", "irshift"),
    *("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow"),
)
_MAX_STEPS = 8 * MAX_NODES  # some steps make no node


class Recorder:
    """One trace of a call's rules. `like` is the call's q."""

    def __init__(self, like: Any) -> None:
        self.like = like
        self.steps: list[tuple[Any, ...]] = list(_INPUT_STEPS)
        self.lines: list[tuple[str, int] | None] = [None] * len(INPUTS)
        self.numbers: list[Any] = []
        self.arrays: list[Any] = []
        self._array_places: list[int] = []

    def line(self, depth: int = 1) -> tuple[str, int] | None:
        """The user's line, which is at least `depth` calls above the caller."""
        frame = sys._getframe(depth + 1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(lines.LIBRARIES):
            frame = frame.f_back
        return frame.f_code.co_filename, frame.f_lineno

    def kind(self, place: int) -> tape.Kind:
        return tape.last_kind(tuple(self.steps[: place + 1]))

    def shape(self, place: int) -> tuple[int, ...]:
        """Only an array that has some of its indices, such as `x[b]`, has any axes."""
        axes = self.kind(place)[1] if self.steps[place][0] == "index" else ()
        return tuple([self.arrays[array].shape[axis] for array, axis in axes])

    def refuse(self, reason: str) -> NoReturn:
        raise TypeError(lines.at(reason, self.line()))

    def run(self, rule: Callable[..., Any], first: int) -> Any:
        """Calls the rule on the inputs from `first` on."""
        return rule(*self.inputs(first))

    def inputs(self, first: int) -> list["Symbol"]:
        return [Symbol(self, place) for place in range(first, len(INPUTS))]

    def build(self, mask: int | None, score: int | None) -> tape.Built:
        """`mask` and `score` are the places of the two results."""
        for number, x in enumerate(self.numbers):
            if type(x) is int and not -(2**63) <= x < 2**63:
                place = [i for i, step in enumerate(self.steps) if step[0] == "number"][number]
                line = next(filter(None, self.lines[place:]), None)  # of the step that uses it
                raise ValueError(lines.at(f"a rule's integers must fit int64, got {x}", line))
        return build_or_refuse(tuple(self.steps), self.lines, mask, score)

    def adopt(self, array: Any) -> Any:
        """Convert a captured array to the framework of q, or raise an error."""
        if not isinstance(array, np.ndarray):
            raise self.foreign(array)
        return array

    def foreign(self, array: Any) -> TypeError:
        kinds = (f"{type(x).__module__}.{type(x).__name__}" for x in (array, self.like))
        return TypeError("a rule reads a {}, but q is a {}".format(*kinds))

    def record(self, step: tuple[Any, ...], depth: int = 3) -> "Symbol":
        place = len(self.steps)
        if place > _MAX_STEPS:
            raise too_large()
        self.steps.append(step)
        self.lines.append(self.line(depth))
        return Symbol(self, place)

    def call(self, name: str, args: Any, keywords: Any = None) -> "Symbol":
        if name not in FUNCTIONS:
            self.refuse(f"a rule cannot use {name}; docs/rules.md lists what it can use")
        if name in _POWERS and len(args) == 2:
            return self.record((name, (), self.place(args[0]), self._exponent(args[1])))
        if not keywords:
            return self.record((name, (), *map(self.place, args)))
        places = [self.place(x) for x in (*args, *keywords.values())]
        return self.record((name, tuple(keywords), *places))

    def index(self, array: Any, indices: Any) -> "Symbol":
        indices = indices if type(indices) is tuple else (indices,)
        place = self.place(array) if type(array) is Symbol else self._array(array)
        return self.record(("index", place, *map(self.place, indices)))

    def place(self, x: Any) -> int:
        """The position on the tape of the step that gives this operand."""
        kind = type(x)
        if kind is Symbol:
            if x._recorder is not self:
                self.refuse("a rule uses a value that was kept from an earlier call")
            return x._place  # type: ignore[no-any-return]
        if kind is int:
            self.numbers.append(x)
            return self._leaf(("number", "int"))
        if kind is bool:
            return self._leaf(("constant", x is True, "bool"))
        if kind is float and (x == math.inf or x == -math.inf):
            return self._leaf(("constant", math.inf if x > 0 else -math.inf, "float"))
        if kind.__name__ in _NUMBERS:
            self.numbers.append(x)
            return self._leaf(("number", _NUMBERS[kind.__name__]))
        return self._other(x)

    def _other(self, x: Any) -> int:
        if isinstance(x, np.generic):
            return self.place(x.item())
        if isinstance(x, int | float):  # a subclass, such as an enumeration
            return self.place(int(x) if isinstance(x, int) else float(x))
        if isinstance(x, (slice, type, np.dtype)) or not hasattr(x, "ndim"):
            return self._leaf(("setting", self._setting(x)))
        if x.ndim and all(length == 1 for length in x.shape):
            return self.index(x, (0,) * x.ndim)._place
        return self._array(x)

    def _setting(self, x: Any) -> str | None:
        if x is None or x is Ellipsis:
            return None if x is None else tape.ELLIPSIS
        if isinstance(x, slice):
            if x.start is not None or x.stop is not None or x.step is not None:
                self.refuse(SLICE)
            return tape.WHOLE_AXIS
        if isinstance(x, str | type) or type(x).__name__ == "dtype" or isinstance(x, np.dtype):
            return type_named(str(x)) or str(x)
        return type(x).__name__

    def _exponent(self, x: Any) -> int:
        if type(x) is int or type(x) is float:
            for known in EXPONENTS:
                if x == known:
                    return self._leaf(("constant", known, "int" if type(x) is int else "float"))
        return self.place(x)

    def _array(self, x: Any) -> int:
        for number, known in enumerate(self.arrays):
            if known is x:
                return self._array_places[number]
        type = self._element_type(x)
        if type is None:
            self.refuse(f"a rule can read arrays of booleans, integers and floats, got {x.dtype}")
        self.arrays.append(x)
        self._array_places.append(self._leaf(("array", type, x.ndim)))
        return self._array_places[-1]

    def _element_type(self, x: Any) -> str | None:
        if x.dtype not in _types:
            _types[x.dtype] = type_named(str(x.dtype))
        return _types[x.dtype]

    def _leaf(self, step: tuple[Any, ...]) -> int:
        self.steps.append(step)
        self.lines.append(None)
        return len(self.lines) - 1


_types: dict[Any, str | None] = {}  # NumPy takes microseconds to name a dtype


def build_or_refuse(
    steps: tape.Steps, where: Sequence[tuple[str, int] | None], mask: int | None, score: int | None
) -> tape.Built:
    try:
        built = tape.build(steps, mask, score)
    except tape.StepError as error:
        reason, place = error.args
        raise TypeError(lines.at(reason, lines.or_caller(where[place]))) from None
    if built.rules is not None and built.fallible:
        built.rules.lines = [where[place] for place in built.fallible]
    return built


def type_named(dtype: str) -> str | None:
    for type in "bool", "float", "int":
        if type in dtype:
            return type
    return {">f": "float", ">i": "int", ">u": "int"}.get(dtype[:2])


def _method(name: str) -> Callable[..., "Symbol"]:
    def method(self: "Symbol", *args: Any, **keywords: Any) -> "Symbol":
        return self._recorder.call(name, (self, *args), keywords)

    return method


def _operator(name: str, reflected: bool = False) -> Callable[..., "Symbol"]:
    def operator(self: "Symbol", other: Any) -> "Symbol":
        recorder = self._recorder
        place = recorder.place(other)
        step = (name, (), place, self._place) if reflected else (name, (), self._place, place)
        return recorder.record(step, depth=2)

    return operator


def _refusal(reason: str) -> Callable[..., NoReturn]:
    def refuse(self: "Symbol", *args: Any, **keywords: Any) -> NoReturn:
        self._recorder.refuse(reason)

    return refuse


class Symbol:
    """One value of a rule, for any pair. It has the methods of NumPy's arrays and torch's."""

    __slots__ = ("_place", "_recorder")

    def __init__(self, recorder: Recorder, place: int) -> None:
        self._recorder, self._place = recorder, place

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _method("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("lshift"), _operator("lshift", True)
    __rshift__, __rrshift__ = _operator("rshift"), _operator("rshift", True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = map(_operator, ("eq", "ne"))  # type: ignore[assignment]
    __neg__, __pos__, __abs__, __invert__ = map(_method, ("neg", "pos", "abs", "invert"))
    __floor__, __ceil__, __trunc__, __round__ = map(_method, ("floor", "ceil", "trunc", "round"))

    __bool__ = _refusal(BRANCH)
    __index__ = __array__ = __hash__ = _refusal(PLAIN_INDEX)
    __int__ = __float__ = item = _refusal(PYTHON_NUMBER)
    __iter__ = _refusal("a rule computes with single values, so index one element at a time")

    def __divmod__(self, other: Any) -> tuple["Symbol", "Symbol"]:
        return self // other, self % other

    def __getitem__(self, indices: Any) -> "Symbol":
        return self._recorder.index(self, indices)

    def __len__(self) -> int:
        if not (shape := self.shape):  # torch asks this of every index, so no line is looked up
            raise TypeError("a rule's single values have no length, and cannot become new arrays")
        return shape[0]

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._recorder.shape(self._place)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        reason = f"a rule cannot use .{name}; docs/rules.md lists what it can use"
        raise AttributeError(lines.at(reason, self._recorder.line()))

    def where(self, condition: Any, other: Any) -> "Symbol":
        return self._recorder.call("where", (condition, self, other))

    @property
    def device(self) -> Any:
        return getattr(self._recorder.like, "device", "cpu")

    @property
    def dtype(self) -> Any:
        like, type = self._recorder.like, self._recorder.kind(self._place)[0]
        real = "float64" if "float64" in str(getattr(like, "dtype", "float64")) else "float32"
        name = {"bool": "bool", "int": "int64", "float": real}[type]
        return getattr(sys.modules["torch"], name) if hasattr(like, "detach") else np.dtype(name)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **keywords: Any) -> "Symbol":
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self._recorder.call(name, args, keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> "Symbol":
        return self._recorder.call(function.__name__, args, keywords)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, keywords: Any = None) -> Any:
        return call_torch(function, args, keywords)


for _name in FUNCTIONS:
    if _name not in vars(Symbol):
        setattr(Symbol, _name, _method(_name))


def recorder_of(values: Any) -> Recorder | None:
    for x in values:
        if type(x) is Symbol:
            return x._recorder
        if (type(x) is tuple or type(x) is list) and (found := recorder_of(x)) is not None:
            return found
    return None


def call_torch(function: Any, args: Any, keywords: Any) -> Any:
    """A torch function or a tensor's method, which is recorded if it is given a `Symbol`."""
    recorder = recorder_of(args) or (recorder_of(keywords.values()) if keywords else None)
    if recorder is None:
        return function(*args, **(keywords or {}))
    name = f"{function.__name__}"  # Dynamo needs the f-string
    if name in ("__getitem__", "getitem"):
        return recorder.index(args[0], args[1])
    if name.startswith("__") or name in _OPERATORS:
        name = name.strip("_")
        if name not in FUNCTIONS and name[0] == "r" and name[1:] in FUNCTIONS:
            name, args = name[1:], args[::-1]
        elif name not in FUNCTIONS and name[0] == "i" and name[1:] in FUNCTIONS:  # x += y
            name = name[1:]
    elif name == "where" and function is not sys.modules["torch"].where:
        args = (args[1], args[0], *args[2:])
    elif not args and "input" in keywords and name != "where":
        args, keywords = (keywords["input"],), {k: x for k, x in keywords.items() if k != "input"}
    return recorder.call(name.removeprefix("special_"), args, keywords)
