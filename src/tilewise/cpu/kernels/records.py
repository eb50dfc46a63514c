"""What the host hands to a kernel: records of 64-bit fields, laid out in this order."""

from typing import Any, NamedTuple

Field = Any  # a number on the host, a column of them in a table, or a traced value in a kernel


class Frame(NamedTuple):
    """A call. It follows the threads' `COUNTERS`, and each array's address follows it."""

    stop: Field  # the first task that is not to be run
    scratch: Field  # the first thread's
    scratch_bytes: Field
    constants: Field
    partials: Field  # the results of split keys
    tickets: Field  # a word for each task, at first 0, by which tasks wait for each other


COUNTERS = 8  # words: the next task and the next thread, on a cache line of their own


class Constants(NamedTuple):
    """A plan. Each array's `Strides` follow it."""

    # As float64:
    scale: Field
    softcap: Field
    dropout_gain: Field
    # As int64:
    dropout_threshold: Field
    kv_heads: Field
    group: Field
    page_size: Field
    threads: Field
    # Filled in by `Launch`:
    run: Field = 1  # the tasks that a thread takes at once
    brief: Field = 0  # 1 if the call is too short to repay balancing or prefetching
    sequences: Field = 0  # a table of `Sequence`
    offsets: Field = 0  # (sequence, array): where the sequence starts in the array, in bytes
    items: Field = 0  # a table of `Item`
    give_way: Field = 0  # see `Pointer.await_at_least`


class Strides(NamedTuple):
    """In bytes."""

    page: Field
    head: Field
    row: Field
    column: Field


class Sequence(NamedTuple):
    """See `problem.sequences.Sequences`."""

    k_len: Field
    q_offset: Field
    k_offset: Field
    lower: Field
    upper: Field


class Item(NamedTuple):
    """A panel of rows against a range of keys. Task t is item `t // kv_heads` of one KV head."""

    sequence: Field
    row_start: Field
    row_stop: Field
    key_start: Field
    key_stop: Field
    # Where a panel's keys are split over several items:
    parts: Field = 1
    part: Field = 0
    partial: Field = 0  # the first of the panel's strips in `Frame.partials`, in units of heads
    ticket: Field = 0  # the item at which the parts that have finished are counted
    # Backward, where a sequence's panels add to dk and dv in turn, from the last to the first:
    previous: Field = 0  # the item before this one
    previous_start: Field = 0  # its `key_start`, or past any key if there is none
    next_stop: Field = 0  # the `key_stop` of the item after this one, or 0


class BiasTurn(NamedTuple):
    """How a backward task adds to a gradient of the bias that it shares with others."""

    copy: Field  # the offset of the copy that it adds to, in bytes
    after: Field  # the task that must pass each chunk first, or -1
