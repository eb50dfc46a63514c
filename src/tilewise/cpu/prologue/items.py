"""A kernel's work as items: panels of rows against ranges of keys.

Which kernel serves a sequence, and where its keys are split, depend on that sequence alone. That is
why its bits depend on neither the rest of the batch nor the number of threads.

Costs are in FMA instructions, of which a core runs 4 to 8 in a nanosecond.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tilewise.cpu.kernels import records
from tilewise.cpu.kernels.mask_summary import BAND
from tilewise.cpu.kernels.records import (
    BACKWARD_WORK,
    NO_KEY,
    SLICE_COST,
    SOFTMAX_COST,
    Item,
    Sequence,
    edit,
    words,
    write,
)
from tilewise.cpu.kernels.structure import LATENT_WIDTH
from tilewise.cpu.prologue.sequences import Totals
from tilewise.cpu.prologue.workspace import Workspace
from tilewise.cpu.simd.control import Variable, loop, when
from tilewise.cpu.simd.memory import CACHE_LINE, Index
from tilewise.cpu.simd.values import Value, ceil_div, maximum, minimum, round_up, where
from tilewise.problem import visibility
from tilewise.problem.call import INDICES
from tilewise.problem.shapes import MAX_LENGTH

TASKS_PER_THREAD = 16  # then the wait for the last task is 3% of the call
MIN_PANEL = 128  # rows; with fewer, packing the keys costs more than the balance gains
SPARSE_PANEL = 512  # rows; with a mask_mod even a long call allows these, as few keys may show
FEW_THREADS = 8  # with more than these, panels may shrink further to give each thread 4 tasks
MAX_COST = 2**50  # sums stop here, well before they could overflow

# A sequence with far more keys than rows has its keys split into parts, at fixed positions.
SPLIT_KEYS = 1024  # a part's length is a multiple of this, and so of any chunk
KEYS_PER_ROW = 16  # at least, to keep the partial results far smaller than the keys
MAX_PARTS = 256  # of one sequence, unless a part would then pass `LONG_KEYS`
LONG_KEYS = 2**15  # in a part, unless its rows need more; a longer one would delay Ctrl-C

LIST_SPLIT = 2  # divides `KEYS_PER_ROW` for a list, which has only a few thousand keys
LIST_PARTS = 16  # at most, since each part of a list in `key_indices` reads all of its entries

APPEND_TOKENS = 256  # of an item of the append
SUMMARY_BYTES = 2**18  # of the mask, for an item of its summary
MASK, SUMMARY = len(INDICES), len(INDICES) + 1  # if present, they come first among the arrays


class Items:
    """The items of one kernel, written as a table into the workspace."""

    def __init__(self, workspace: Workspace, totals: Totals, kernel: Value) -> None:
        self._workspace, self._settings, self.totals = workspace, workspace.settings, totals
        self.backward = kernel == records.BACKWARD
        # Whether the kernel searches for visible tiles, so that its costs are only upper bounds.
        self.searches = (self.backward | (kernel == records.FORWARD)) & (
            self._settings.search_chunk > 0
        )
        self._work = where(self.backward, BACKWARD_WORK, 1)
        self._width = self._settings.columns + SOFTMAX_COST  # the cost of a vector of scores
        constants, self._selects = workspace.constants, self._settings.selects != 0
        listed = constants.list_entries * constants.key_block
        self._listed = where(self._selects, minimum(listed, MAX_LENGTH), MAX_LENGTH)  # by a row
        self.panel_rows = self._choose_panel_rows()
        with when(self.searches):
            self._reserve_pyramids()
        self.table = workspace.reserve(0)
        self._count, self._strips = Variable(0), Variable(0)
        self._heads = Variable(workspace.sizes.kv_heads)

        with when(kernel == records.APPEND):
            self._list_appends()
        with when(kernel == records.SUMMARISE):
            self._list_mask_bands()
        with when(kernel >= records.FORWARD):
            for n, sequence in self._sequences():
                with when(self._decodes(sequence) == (kernel == records.DECODE)):
                    self._list_panels(n, sequence)
        self.count, self.heads = self._count.value, self._heads.value
        self.partial_strips = self._strips.value  # of one head
        with when(self.backward):
            self._favour_long_chains()

    def __getitem__(self, index: Index) -> Any:
        """An `Item` whose fields may be assigned to."""
        return edit(Item, self.table, index)

    def _sequences(self) -> Iterator[tuple[Value, Sequence]]:
        for n in loop(0, self.totals.sequences):
            yield n, self._workspace.sequence(n)

    def _add(self, item: Item) -> None:
        write(item, self._workspace.extend(words(Item)))
        self._count.value += 1

    def _decodes(self, sequence: Sequence) -> Value:
        """Whether the decode kernel serves this sequence."""
        settings = self._settings
        rows = self._rows_with_same_keys(sequence.q_len * self._workspace.constants.group)
        long = minimum(sequence.k_stop - sequence.k_start, self._listed) >= KEYS_PER_ROW * rows
        suits: Value = rows <= where(long, settings.decode_rows, settings.few_rows)
        return suits & (self._workspace.code(records.DECODE) != 0)

    def _rows_with_same_keys(self, rows: Value) -> Value:
        """How many of these rows may share a panel: all of them, or those of one list."""
        return maximum(where(self._selects, self._workspace.constants.list_heads, rows), 1)

    def _reserve_pyramids(self) -> None:
        settings = self._settings
        for _, sequence in self._sequences():
            chunks = where(
                self._decodes(sequence), 0, ceil_div(sequence.k_len, settings.search_chunk)
            )
            pyramid = self._workspace.reserve(2 * chunks * settings.pyramid_words, fill=0)
            sequence.pyramid = pyramid.address  # type: ignore[misc]

    def _choose_panel_rows(self) -> Value:
        """As many rows as leave enough tasks for the threads, and allow a prompt Ctrl-C.

        Panels decide the order of the sums in dk and dv, so there they are alike for few threads.
        """
        workspace, settings, threads = self._workspace, self._settings, self._settings.threads
        tasks = where(threads == 1, 1, threads * TASKS_PER_THREAD)
        tasks = where(self.backward, 4 * maximum(threads, FEW_THREADS), tasks)
        total = self.totals.queries * workspace.sizes.q_heads
        # The 128 heads of one latent decoding step are work enough for two threads.
        wide = ~self.backward & (settings.columns >= 4 * LATENT_WIDTH)
        starved = ((threads > FEW_THREADS) | wide) & (total < 4 * MIN_PANEL * threads)
        rows = maximum(total // tasks, where(starved, MIN_PANEL // 2, MIN_PANEL))
        keys = minimum(self.totals.most_keys, settings.left + settings.right + 1)
        keys = maximum(minimum(keys, self._listed), 1)
        prompt = SLICE_COST * settings.lanes // (self._work * self._width * keys)
        prompt = where(self.searches, maximum(prompt, SPARSE_PANEL), prompt)
        rows = minimum(minimum(rows, settings.panel), prompt)
        result = Variable(maximum(rows // settings.block, 1) * settings.block)
        with when((threads > FEW_THREADS) & (total > 0)):
            result.value = self._fill_last_round(result.value)
        return result.value

    def _fill_last_round(self, most: Value) -> Value:
        """The panel of `most` rows, or as few as half, with which equal tasks would end soonest.

        The threads run such tasks in rounds, and a last round for a few leaves the others idle.
        """
        workspace, settings, sequences = self._workspace, self._settings, self.totals.sequences
        length = ceil_div(self.totals.queries * workspace.constants.group, sequences)
        best, shortest = Variable(most), Variable(MAX_COST)
        for fewer in loop(0, most // 2 + 1, settings.block):
            rows = most - fewer
            tasks = ceil_div(length, rows) * sequences * workspace.sizes.kv_heads
            time = ceil_div(tasks, settings.threads) * (rows + settings.lanes // 2)  # see `_cost`
            best.value = where(time < shortest.value, rows, best.value)
            shortest.value = minimum(time, shortest.value)
        return best.value

    def _list_panels(self, n: Value, sequence: Sequence) -> None:
        """A sequence's panels, from the last to the first.

        The rows before and after those that see keys get panels too, for their zeros to be written.
        """
        group = self._workspace.constants.group
        live = sequence.q_start * group, sequence.q_stop * group
        keys = sequence.k_start, sequence.k_stop
        part_length = self._split(live[1] - live[0], keys[1] - keys[0])
        later = _Panel(Variable(0), Variable(0), Variable(0))
        for run in loop(0, 3):
            first = where(run == 0, live[1], where(run == 1, live[0], 0))
            last = where(run == 0, sequence.q_len * group, where(run == 1, live[1], live[0]))
            for start, stop in self._panels_backwards(first, last):
                band = sequence.lower, sequence.upper
                key_start, _ = visibility.span(start // group, *band, *keys, minimum, maximum)
                _, key_stop = visibility.span((stop - 1) // group, *band, *keys, minimum, maximum)
                key_start, key_stop = (where(run == 1, x, 0) for x in (key_start, key_stop))
                self._list_parts(
                    Item(n, start, stop, key_start, key_stop, 0, 0), part_length, later
                )

    def _panels_backwards(self, first: Value, last: Value) -> Iterator[tuple[Value, Value]]:
        """(start, stop) of each panel of these rows."""
        size, together = self.panel_rows, self._rows_with_same_keys(last - first)
        panels = ceil_div(together, size)
        for passed in loop(0, last - first, together):
            end = last - passed
            for i in loop(0, panels):
                start = end - together + (panels - 1 - i) * size
                yield start, minimum(start + size, end)

    def _split(self, rows: Value, keys: Value) -> Value:
        """The length of a part. Listed keys are taken to be spread evenly over all the keys."""
        met = minimum(keys, self._listed)
        length = _part_length(where(self._selects, rows // LIST_SPLIT, rows), met)
        parts = maximum(minimum(ceil_div(met, length), LIST_PARTS), 1)
        return where(self._selects & (parts > 1), ceil_div(keys, parts), length)

    def _list_parts(self, panel: Item, length: Value, later: "_Panel") -> None:
        """A panel's keys, cut at the multiples of `length`, each linked to the `later` panel's."""
        first = panel.key_start // length
        parts = maximum(ceil_div(panel.key_stop, length) - first, 1)
        rows, first_item = panel.row_stop - panel.row_start, self._count.value
        working = panel.key_start < panel.key_stop
        for part in loop(0, parts):
            start = maximum(panel.key_start, (first + part) * length)
            stop = minimum(panel.key_stop, (first + part + 1) * length)
            rank = first + part - later.first_part.value
            previous, previous_start = later.first_item.value + rank, Variable(NO_KEY)
            with when(working & visibility.visible(rank, 0, later.parts.value)):
                previous_start.value = self[previous].key_start
                self[previous].next_stop = stop
            cost = self._cost(rows, minimum(stop - start, ceil_div(self._listed, parts)))
            split = parts, part, self._strips.value
            self._add(
                Item(*panel[:3], start, stop, cost, cost, *split, previous, previous_start.value)
            )
        self._strips.value += where(parts > 1, parts * ceil_div(rows, self._settings.lanes), 0)
        later.first_item.value, later.first_part.value = first_item, first
        later.parts.value = where(working, parts, 0)

    def _cost(self, rows: Value, keys: Value) -> Value:
        """The pairs, and what each row and each key costs to load."""
        settings = self._settings
        rows = round_up(rows, where(rows <= settings.decode_rows, 4, settings.lanes))
        seen = minimum(keys, settings.left + settings.right + settings.block)
        cost: Value = (rows * (seen + 16) // settings.lanes + keys // 2) * self._width * self._work
        return cost

    def _favour_long_chains(self) -> None:
        """Add to an item's priority all the work that waits for it, which also puts it first."""
        for i in loop(0, self.count):
            item = self[self.count - 1 - i]
            with when(item.previous_start != NO_KEY):
                previous = self[item.previous]
                previous.priority = minimum(previous.priority + item.priority, MAX_COST)

    def _list_appends(self) -> None:
        """An item's rows are new tokens, and its keys the places that they go to."""
        for n, sequence in self._sequences():
            stored = sequence.k_len - sequence.appended
            for start in loop(0, sequence.appended, APPEND_TOKENS):
                stop = minimum(start + APPEND_TOKENS, sequence.appended)
                cost = (stop - start) * self._settings.columns
                self._add(Item(n, start, stop, stored + start, stored + stop, cost, cost))

    def _list_mask_bands(self) -> None:
        """An item's rows are queries. What heads or sequences share of the mask is read once."""
        workspace, sizes = self._workspace, self._workspace.sizes
        mask, summary = workspace.operand(MASK), workspace.operand(SUMMARY)
        self._heads.value = where(mask.head != 0, sizes.q_heads, minimum(sizes.q_heads, 1))
        queries = where(mask.row != 0, sizes.q_len, minimum(sizes.q_len, 1))
        keys = where(summary.column != 0, sizes.k_len, CACHE_LINE)
        needed, latest = Variable(False, self.backward.type), Variable(0)
        lower, upper = (
            Variable(MAX_LENGTH),
            Variable(-MAX_LENGTH),
        )  # a band that holds all of theirs
        for _, sequence in self._sequences():
            needed.value |= ~self._decodes(sequence)  # that kernel reads the mask itself
            lower.value = minimum(lower.value, sequence.lower)
            upper.value = maximum(upper.value, sequence.upper)
        banded = (mask.row != 0) & (summary.column != 0)
        band = where(banded, lower.value, -MAX_LENGTH), where(banded, upper.value, MAX_LENGTH)
        width = minimum(keys, maximum(band[1] - band[0], 0) + BAND)
        rows = round_up(ceil_div(SUMMARY_BYTES, width + 1), BAND)
        # Only the band is written, so the summary's rows may overlap but for that and its ends.
        summary.row = minimum(summary.row, round_up(width + 3 * CACHE_LINE, CACHE_LINE))  # type: ignore[misc]
        self._workspace.constants.lower, self._workspace.constants.upper = band
        for n in loop(0, where(needed.value, self.totals.sequences, 0)):
            # The summary is contiguous, so a part of it that is new lies after all the others.
            with when(workspace.starts(n)[SUMMARY] > latest.value):
                latest.value = workspace.starts(n)[SUMMARY]
                for start in loop(0, queries, rows):
                    stop = minimum(start + rows, queries)
                    cost = (stop - start) * width // 4
                    self._add(Item(n, start, stop, 0, keys, cost, cost))


class _Panel(NamedTuple):
    """Where the items of a panel lie in the table, and which parts of the keys they have."""

    first_item: Variable
    first_part: Variable
    parts: Variable


def _part_length(rows: Value, keys: Value) -> Value:
    length = minimum(keys // MAX_PARTS + 1, LONG_KEYS)
    length = round_up(maximum(rows * KEYS_PER_ROW, length), SPLIT_KEYS)
    return where(keys > length, length, MAX_LENGTH)
