"""The order in which backward tasks add to the entries of a bias's gradient that they share.

Such tasks form a chain, in the order in which they are handed out, and pass each chunk of keys one
after another. Where that leaves too few chains to occupy many threads, the tasks spread over copies
of the gradient, which the host adds up.
"""

from tilewise.cpu.kernels.records import BiasOrder, entry, words, write
from tilewise.cpu.prologue.items import Items
from tilewise.cpu.prologue.workspace import Workspace
from tilewise.cpu.simd.control import Variable, loop, when
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import Value, ceil_div, maximum, minimum, round_up, where

CHAINS = 32  # that are enough
COPY_BYTES = 2**23  # of all copies together


def order_bias_sums(workspace: Workspace, items: Items, order: Pointer) -> Pointer:
    """Returns the table of each task's `BiasOrder`."""
    settings, group = workspace.settings, workspace.constants.group
    gradient, tasks = workspace.operand(settings.d_bias), items.count * items.heads

    # The gradient falls into shares by batch entry, head and panel. Each share has its own chains.
    size, entry_size = maximum(settings.bias_bytes, 1), maximum(settings.bias_entry_bytes, 1)
    entries = maximum(size // entry_size, 1)
    heads = where(gradient.head != 0, items.heads, 1)
    whole_queries = (gradient.head != 0) | (items.panel_rows % group == 0)
    alike = (entries == items.totals.sequences) | _start_alike(workspace, items)
    by_panel = (gradient.row != 0) & whole_queries & alike & (settings.selects == 0)
    panels = where(by_panel, ceil_div(workspace.sizes.q_len * group, items.panel_rows), 1)
    shares = entries * heads * panels

    copies = minimum(minimum(CHAINS // shares, COPY_BYTES // size), tasks // shares // 2)
    copies, padded = maximum(copies, 1), round_up(size, 8)
    extra = workspace.reserve((copies - 1) * padded // 8, fill=0)
    workspace.report.bias_copies, workspace.report.bias_copy = copies - 1, workspace.offset(extra)

    table = workspace.reserve(tasks * words(BiasOrder))
    counts, latest = workspace.reserve(shares, fill=0), workspace.reserve(shares * copies, fill=-1)
    for task in loop(0, tasks):
        index, head = order[task // items.heads], task % items.heads
        item, identity = items[index], index * items.heads + head
        place = entry(BiasOrder, table, identity)
        write(BiasOrder(0, -1), place)
        with when(item.key_start < item.key_stop):
            start = workspace.starts(item.sequence)[settings.d_bias] - gradient.address
            row = item.row_start - workspace.sequence(item.sequence).q_start * group
            panel = where(by_panel, row // items.panel_rows, 0)
            share = (start // entry_size * heads + head % heads) * panels + panel
            copy = counts[share] % copies
            distance = where(copy == 0, 0, extra.address + (copy - 1) * padded - gradient.address)
            write(BiasOrder(distance, latest[share * copies + copy]), place)
            latest[share * copies + copy] = identity
            counts[share] += 1
    return table


def _start_alike(workspace: Workspace, items: Items) -> Value:
    """Whether the panels of all sequences are cut at the same rows."""
    least, greatest = Variable(workspace.sizes.q_len), Variable(0)
    for n in loop(0, items.totals.sequences):
        sequence = workspace.sequence(n)
        with when(sequence.q_start < sequence.q_stop):
            least.value = minimum(least.value, sequence.q_start)
            greatest.value = maximum(greatest.value, sequence.q_start)
    return least.value >= greatest.value
