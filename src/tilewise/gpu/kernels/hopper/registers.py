"""A warp group's tiles in its registers: their layouts, products and stores."""

# mypy: disable-error-code="untyped-decorator"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from tilewise.gpu.kernels import rows, schedule
from tilewise.gpu.kernels.arguments import Context, Params
from tilewise.gpu.kernels.formulas import INF
from tilewise.gpu.kernels.hopper import pipeline
from tilewise.gpu.kernels.hopper.pipeline import ROWS, matrix
from tilewise.gpu.kernels.scores import Scores
from tilewise.problem.shapes import Strides


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def _store_layout(columns: int) -> gl.BlockedLayout:
    """16 bytes for a thread, and each warp keeps the rows that it has in a product."""
    across = min(columns // 8, 32)
    return gl.BlockedLayout([1, 8], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def zeros(columns: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, columns], gl.float32, product_layout(columns))


@gluon.jit
def down(start: gl.tensor, columns: gl.constexpr) -> gl.tensor:
    """The indices of the rows of a product that has `columns`."""
    return start + gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(columns)))


@gluon.jit
def across(start: gl.tensor, columns: gl.constexpr) -> gl.tensor:
    return start + gl.arange(0, columns, gl.SliceLayout(0, product_layout(columns)))


@gluon.jit
def beside(x: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """A number for each row, as a column of `tile`. No number changes its thread."""
    return gl.convert_layout(x, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def start_products(a: gl.shared_memory_descriptor, b: gl.shared_memory_descriptor) -> gl.tensor:
    """The dot product of each row of `a` with each row of `b`, to be waited for."""
    return warpgroup_mma(a, b.permute((1, 0)), zeros(b.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def resident(
    tiles: gl.shared_memory_descriptor, part: gl.tensor, columns: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """A group's tile for a job, as the left side of products that have `columns`."""
    tile = matrix(tiles, part)
    return tile.load(gl.DotOperandLayout(0, product_layout(columns), 2)) if C.in_registers else tile


@gluon.jit
def opaque_copy(tile: gl.tensor, n: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """A copy of a tile in registers, which seems to change with each use `n` of a ring.

    ptxas 12.8 may give the registers of a left side that never changes to another product's.
    """
    if C.in_registers:
        zero = gl.zeros_like(tile, dtype=gl.int16) + pipeline.opaque_zero(n).to(gl.int16)
        tile = gl.inline_asm_elementwise(
            "xor.b32 $0, $1, $2;", "=r,r,r", [tile, zero], tile.dtype, True, 2
        )
    return tile


@gluon.jit
def operand(weights: gl.tensor, total: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """`weights` as the left side of a product that is added to `total`."""
    return gl.convert_layout(weights.to(dtype), gl.DotOperandLayout(0, total.type.layout, 2))


@gluon.jit
def bias_tile(
    tiles: gl.shared_memory_descriptor,
    n: gl.tensor,
    like: gl.tensor,
    present: gl.constexpr,
    by_key: gl.constexpr,
) -> gl.tensor:
    if not present:
        bias = 0.0
    elif by_key:
        bias = matrix(tiles, n).permute((1, 0)).load(like.type.layout)
    else:
        bias = matrix(tiles, n).load(like.type.layout)
    return bias


@gluon.jit
def band_masked(scores: Scores, span: gl.tuple, start: gl.tensor, edge: gl.tensor) -> Scores:
    """On an edge, with -inf outside each row's `span` of columns, which count from `start`.

    Of every 8 columns a thread has 2, so of up to 128 it has 32. It marks the visible ones in a
    word, whose bits become predicates several at a time.
    """
    tile = scores.scores
    if edge:
        column = across(0, tile.shape[1])[None, :]
        marks = _below(span[1] - start, column & 6) & ~_below(span[0] - start, column & 6)
        tile = gl.where(marks & (1 << ((column >> 3) * 2 + (column & 1))) != 0, tile, -INF)
    return Scores(tile, scores.gain, scores.visible, scores.cap_slope, scores.unmodified)


@gluon.jit
def _below(limit: gl.tensor, own: gl.tensor) -> gl.tensor:
    """The marks of the columns below `limit`, for the thread whose first is `own`."""
    limit = gl.minimum(gl.maximum(limit, 0), 128)[:, None]
    count = (limit >> 3) * 2 + gl.minimum(gl.maximum((limit & 7) - own, 0), 2)
    return ((gl.to_tensor(1).to(gl.int64) << count) - 1).to(gl.int32)


@gluon.jit
def store(
    x: gl.tensor,
    tile: gl.tensor,
    strides: Strides,
    params: Params,
    at: gl.tuple,
    count: gl.tensor,
    size: gl.constexpr,
) -> None:
    """The first `count` rows of `tile`, into a contiguous array at (sequence, head, row)."""
    tile = tile.to(x.dtype.element_ty)
    if tile.dtype != gl.float32:  # of which a product's layout already writes whole sectors
        tile = gl.convert_layout(tile, _store_layout(tile.shape[1]))
    row = gl.arange(0, ROWS, gl.SliceLayout(1, tile.type.layout))[:, None]
    column = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    x += schedule.result_rows(strides, params, at[0], at[1], at[2] + row) * size
    gl.store(x + column, tile, (row < count) & (column < size))


@gluon.jit
def ask_redo(redo: gl.tensor, flag: gl.tensor, suspect: gl.tensor) -> None:
    """If any row is `suspect`, set the call's flag and the signal `flag`."""
    redo += gl.zeros_like(suspect, dtype=gl.int32)
    gl.store(redo, 1, suspect)
    gl.store(redo + flag, 1, suspect)


@gluon.jit
def checked(
    gradient: gl.tensor, valid: gl.tensor, redo: gl.tensor, flag: gl.tensor, ctx: Context
) -> gl.tensor:
    """With zeros for the rows of padding. A NaN or an overflow in the others asks for a redo."""
    gradient = gl.where(beside(valid, gradient), gradient, 0.0)
    ask_redo(redo, flag, rows.has_overflowed((gradient,), ctx))
    return gradient
