"""From a kernel's items to its launches: their order, their threads, and what the tasks share."""

from tilewise.cpu.kernels import records
from tilewise.cpu.kernels.records import (
    COUNTERS,
    SLICE_COST,
    Launch,
    Progress,
    Report,
    words,
    write,
)
from tilewise.cpu.prologue.bias_order import order_bias_sums
from tilewise.cpu.prologue.items import MAX_COST, TASKS_PER_THREAD, Items
from tilewise.cpu.prologue.workspace import Workspace
from tilewise.cpu.simd.control import Variable, call, loop, repeat_while, return_if, when
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import I64, Value, ceil_div, maximum, minimum, where

MAX_RUN = 8  # tasks that a thread takes at once
SMALL_COST = 200_000  # about 25 µs, and a few hundred KiB of arrays
MAX_BUCKETS = 1024  # of the sort; items whose priorities differ by less keep the table's order


class Launches:
    """A linked list in the workspace, which is run in order."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._most_threads = workspace, Variable(0)
        # The address of the word that is to point to the next launch.
        self._link = Variable(workspace.constants.report + 8 * Report._fields.index("first_launch"))

    @property
    def most_threads(self) -> Value:
        return self._most_threads.value

    def add(self, kernel: Value, items: Items) -> None:
        workspace, settings = self._workspace, self._workspace.settings
        tasks, total, largest, highest = items.count * items.heads, *map(Variable, (0, 1, 0))
        for i in loop(0, items.count):
            total.value = minimum(total.value + items[i].cost, MAX_COST)
            largest.value = maximum(largest.value, items[i].cost)
            highest.value = maximum(highest.value, items[i].priority)
        cost = total.value * items.heads
        threads = maximum(
            minimum(minimum(settings.threads, tasks), cost // settings.handover_cost), 1
        )
        self._most_threads.value = maximum(self.most_threads, threads)

        # Neighbouring heads often share pages of memory, so a thread takes several. Backward tasks
        # wait for each other, so there a thread must not hold one that it is not running.
        small = (cost <= SMALL_COST) & ~items.backward
        spare = cost // (largest.value * TASKS_PER_THREAD * threads)
        run = maximum(minimum(minimum(spare, items.heads), MAX_RUN), 1)
        run = where(items.backward, 1, where(small, ceil_div(tasks, threads), run))

        order = _sort(workspace, items, highest.value)
        waiting = where(items.backward | (items.partial_strips > 0), tasks, 0)
        progress = workspace.reserve(waiting * words(Progress), fill=0)
        partials = workspace.reserve(
            items.partial_strips * items.heads * settings.partial_bytes // 8
        )
        bias_order = Variable(0)
        with when(items.backward & (settings.d_bias != 0)):
            bias_order.value = order_bias_sums(workspace, items, order).address
        tables = [x.address for x in (workspace.tables, items.table, order, partials, progress)]
        fields = (
            kernel,
            threads,
            0,
            tasks,
            items.heads,
            run,
            small.to(I64),
            *tables,
            bias_order.value,
        )
        self._add_slices(Launch(*fields), items, order, cost)

    def run_short_ones(self) -> None:
        """Run launches until one needs the host, which runs the rest.

        That is a slice of a long kernel, a launch on Python's own threads, or a backward pass
        that skips some keys, whose gradients the host has to clear first.
        """
        workspace, settings, report = (
            self._workspace,
            self._workspace.settings,
            self._workspace.report,
        )
        with repeat_while(lambda: report.first_launch != 0):
            place = workspace.at(report.first_launch)
            launch = records.edit(Launch, place + COUNTERS)
            alone, code = launch.threads == 1, workspace.code(launch.kernel)
            needs_pool = ~alone & (settings.openmp_entry == 0)
            needs_zeros = (launch.kernel == records.BACKWARD) & (report.unseen_keys != 0)
            return_if((launch.sliced != 0) | needs_pool | needs_zeros)
            with when(alone):
                call(code, place.address)
            with when(~alone):
                call(settings.openmp_entry, code, place.address, settings.openmp_threads, 0)
            report.first_launch = launch.following

    def _add_slices(self, launch: Launch, items: Items, order: Pointer, cost: Value) -> None:
        """Cut a long launch into equal ones, between which the host looks for a Ctrl-C.

        The work that a search leaves is not known here, so such a launch pauses by itself.
        """
        tasks, threads = launch.stop, launch.threads
        slices = ceil_div(maximum(cost, 1), SLICE_COST * threads)
        stop = Variable(0)
        with repeat_while(lambda: stop.value < tasks):
            start, spent = stop.value, Variable(0)
            stop.value = where((slices == 1) | items.searches, tasks, start)

            def has_room() -> Value:
                ragged = (stop.value - start) % threads != 0
                room: Value = (stop.value < tasks) & ((spent.value < cost // slices) | ragged)
                return room

            with repeat_while(has_room):
                spent.value += items[order[stop.value // items.heads]].cost
                stop.value += 1
            place = self._workspace.reserve(COUNTERS + words(Launch))
            write((start, 0, 0), place)
            write(launch._replace(stop=stop.value, sliced=(slices > 1).to(I64)), place + COUNTERS)
            Pointer.at(self._link.value, I64)[0] = self._workspace.offset(place)
            self._link.value = (
                place + COUNTERS + records.Launch._fields.index("following")
            ).address


def _sort(workspace: Workspace, items: Items, highest: Value) -> Pointer:
    """The items' indices from the highest priority down, by a stable counting sort."""
    buckets = minimum(4 * items.count, MAX_BUCKETS)
    width = highest // buckets + 1
    order, places = workspace.reserve(items.count), workspace.reserve(buckets + 1, fill=0)

    def bucket(i: Value) -> Value:
        rank: Value = (highest - items[i].priority) // width
        return rank

    for i in loop(0, items.count):
        places[bucket(i) + 1] += 1
    for i in loop(0, buckets):
        places[i + 1] += places[i]
    for i in loop(0, items.count):
        place = places + bucket(i)
        order[place[0]] = i
        place[0] += 1
    return order
