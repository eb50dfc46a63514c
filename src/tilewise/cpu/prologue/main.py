"""The prologue, from the call record to the kernels' launches."""

from tilewise.cpu.kernels import records
from tilewise.cpu.kernels.key_list import room_bytes
from tilewise.cpu.prologue.items import Items
from tilewise.cpu.prologue.launches import Launches
from tilewise.cpu.prologue.sequences import Totals, resolve_sequences
from tilewise.cpu.prologue.workspace import Workspace
from tilewise.cpu.simd.control import loop, when
from tilewise.cpu.simd.float_mode import float_mode
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import maximum, minimum, where


def prologue(request: Pointer) -> None:
    """Until its last step it writes only to the workspace, so a refused call changes nothing."""
    workspace = Workspace(request)
    workspace.constants.group = workspace.sizes.q_heads // maximum(workspace.sizes.kv_heads, 1)
    workspace.constants.float_mode = float_mode()
    totals = resolve_sequences(workspace)
    with when(workspace.settings.selects != 0):
        _make_room_for_lists(workspace, totals)
    launches = Launches(workspace)
    for kernel in loop(0, len(records.KERNELS)):
        with when(workspace.code(kernel) != 0):
            items = Items(workspace, totals, kernel)
            with when(items.count * items.heads > 0):
                launches.add(kernel, items)
    workspace.reserve_scratch(launches.most_threads)
    launches.run_short_ones()


def _make_room_for_lists(workspace: Workspace, totals: Totals) -> None:
    constants = workspace.constants
    constants.list_heads = where(workspace.settings.shares_lists != 0, constants.group, 1)
    keys = minimum(constants.list_entries * constants.key_block, totals.most_keys)
    constants.list_bytes = room_bytes(maximum(constants.list_entries, keys))
    constants.scratch_bytes += constants.list_bytes
