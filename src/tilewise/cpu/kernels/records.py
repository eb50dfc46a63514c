"""What the host, the prologue and the kernels hand to each other: records of 64-bit fields.

Each class lists its fields in the order in which they lie in memory.
"""

from typing import Any, NamedTuple, TypeVar, cast

from tilewise.cpu.simd.memory import Index, Pointer
from tilewise.cpu.simd.values import I64, Number, Value

Field = Any  # a number on the host, or a traced value in generated code
Record = TypeVar("Record", bound=tuple[Any, ...])

# The kernels, by their numbers. A call runs those that it needs, in this order.
APPEND, SUMMARISE, FORWARD, DECODE, BACKWARD = KERNELS = range(5)
NO_KEY = 2**31  # lies past any key


class Constants(NamedTuple):
    """What the kernels know of a whole call."""

    # These three are float64:
    scale: Field
    softcap: Field
    dropout_gain: Field
    dropout_threshold: Field
    broadcast_dropout: Field
    key_block: Field
    list_entries: Field  # of each list in `key_indices`
    page_size: Field
    operand_count: Field
    scratch_bytes: Field  # of each thread
    yield_function: Field  # see `Pointer.await_at_least`
    # Where these tables start, in words from this record:
    operands: Field  # an `Operand` for each name in `INDICES`, then for each array of the structure
    numbers: Field  # the numbers that the rules captured, as int64 or float64
    # The prologue fills in the rest.
    group: Field = 0  # the query heads of a KV head
    list_heads: Field = 0  # those of them that share a list in `key_indices`; 0 without lists
    list_bytes: Field = 0  # the end of each thread's scratch that holds its list
    float_mode: Field = 0  # the caller's, which every thread takes on
    sequences: Field = 0  # the address of a table of `Sequence`
    starts: Field = 0  # the address of a table: where each sequence starts in each operand
    report: Field = 0  # the address of the `Report`
    # A band that holds every sequence's, outside which a mask is not summarised:
    lower: Field = 0
    upper: Field = 0
    scratch_end: Field = 0  # the threads' scratch lies below this address


class Operand(NamedTuple):
    """An array's place in memory. The strides are in bytes, and 0 where it broadcasts."""

    address: Field = 0  # 0 for an output that the call does not want
    page: Field = 0
    head: Field = 0
    row: Field = 0
    column: Field = 0
    # In a packed call, whether a sequence starts at its first query or at its first key:
    by_query: Field = 0
    by_key: Field = 0
    # For an index: its bytes, negative if it is unsigned, or 0 if `address` holds the value itself.
    integer: Field = 0
    # For a captured array: where its axes' (size, stride) start, in words from `Constants`.
    axes: Field = 0


class Sequence(NamedTuple):
    """See `problem.sequences.Sequences`."""

    q_first: Field
    k_first: Field
    q_len: Field
    k_len: Field
    appended: Field
    q_offset: Field
    k_offset: Field
    lower: Field
    upper: Field
    q_start: Field
    q_stop: Field
    k_start: Field
    k_stop: Field
    pages: Field = 0  # the address of its row of the page table, as int64; only those in use exist
    pyramid: Field = 0  # the address of the intervals of its keys; see `tile_search`


class Item(NamedTuple):
    """A panel of rows against a range of keys. A task is an item for one head."""

    sequence: Field
    row_start: Field
    row_stop: Field
    key_start: Field
    key_stop: Field
    cost: Field  # of one task, in FMA instructions
    priority: Field  # items are handed out from the highest priority down
    # Where a panel's keys are split over several items, which follow each other in the table:
    parts: Field = 1
    part: Field = 0
    partial: Field = 0  # the first of the panel's strips in `Launch.partials`, in units of heads
    # In the backward pass, a sequence's panels add to dk and dv in order, from the last one:
    previous: Field = 0  # the item that adds to these keys before this one
    previous_start: Field = NO_KEY  # its `key_start`
    next_stop: Field = 0  # the `key_stop` of the item that adds after this one, if there is one


class BiasOrder(NamedTuple):
    """How a backward task adds to a gradient of the bias that it shares with others."""

    copy: Field  # the distance in bytes from the gradient to the copy that this task adds to
    after: Field  # the `Task.identity` of the task that must pass each chunk first, or -1


class Progress(NamedTuple):
    """The words by which tasks wait for one task. They start at 0."""

    passed: Field  # it has added its share of the gradients for the chunks that start below this
    arrived: Field  # in the first part of split keys, the number of parts that have finished


# Before a `Launch`, on a cache line of their own, lie the words that its threads change: the next
# task, the next thread, and whether a thread has paused (see `Worker.spend`).
NEXT_TASK, NEXT_THREAD, PAUSED = range(3)
COUNTERS = 8

# Costs are in FMA instructions, of which a core runs 4 to 8 in a nanosecond.
BACKWARD_WORK = 3  # the cost of a backward task, in forward tasks
SOFTMAX_COST = 24  # of a vector of scores, beside its products
SLICE_COST = 250_000_000  # a thread's work between two returns to Python, for Ctrl-C


class Launch(NamedTuple):
    """One run of a kernel on the threads. A long call has many, so that Ctrl-C is noticed."""

    kernel: Field
    threads: Field
    following: Field  # the next launch, in words from the start of the workspace; 0 for none
    stop: Field  # the first task that is not to be run
    heads: Field  # task t is the item `order[t // heads]` for the head `t % heads`
    run: Field  # the tasks that a thread takes at once
    small: Field  # 1 if the call is too short to repay balancing or prefetching
    # The addresses of:
    constants: Field
    items: Field
    order: Field
    partials: Field  # the results of split keys
    progress: Field  # a `Progress` for each task, by its `identity`
    bias_order: Field  # likewise, a `BiasOrder`
    sliced: Field = 0  # 1 if this is one of a kernel's several launches


class Report(NamedTuple):
    """What the prologue and the kernels tell the host. It starts the workspace."""

    first_launch: Field  # that has not run yet; like `Launch.following`
    fault: Field  # 1 + the place in `Rules.fallible` of a node that has failed, or 0
    bias_copies: Field  # of the bias's gradient, beside the gradient itself
    spare_rows: Field  # of a packed q, past the last offset, whose results the host fills in
    sequences: Field  # the table of `Sequence`, in words from the start of the workspace
    unseen_keys: Field  # the rows of k that no query sees; under `key_indices`, any may be one
    bias_copy: Field  # the first of the copies, in words from the start of the workspace


# The prologue returns 0 if all is well, or this, or a size in bytes that its workspace must exceed.
BAD_INDEX = -1


class _Fields:
    """Loads a field each time that it is named, so that none has to live in a register."""

    _names: tuple[str, ...]
    _pointer: Pointer
    _constant: bool

    def __init__(self, names: tuple[str, ...], pointer: Pointer, constant: bool) -> None:
        vars(self).update(_names=names, _pointer=pointer, _constant=constant)

    def __getattr__(self, name: str) -> Value:
        place = self._pointer + self._names.index(name)
        return place.load_constant() if self._constant else place.load()

    def __setattr__(self, name: str, value: Number) -> None:
        self._pointer[self._names.index(name)] = value


def entry(record: type[Record], table: Pointer | Value, index: Index = 0) -> Pointer:
    """Where entry `index` of a table of records lies. The table may be given by its address."""
    start = table if isinstance(table, Pointer) else Pointer.at(table, I64)
    return start + index * words(record)


def read(record: type[Record], table: Pointer | Value, index: Index = 0) -> Record:
    """An entry that does not change while this code runs."""
    return cast(Record, _Fields(_names(record), entry(record, table, index), constant=True))


def edit(record: type[Record], table: Pointer | Value, index: Index = 0) -> Any:
    """An entry whose fields may be assigned to."""
    return _Fields(_names(record), entry(record, table, index), constant=False)


def write(values: tuple[Any, ...], place: Pointer) -> None:
    for i, value in enumerate(values):
        place[i] = value


def words(record: type[Record]) -> int:
    return len(_names(record))


def _names(record: Any) -> tuple[str, ...]:
    return cast(tuple[str, ...], record._fields)
