"""What a back end offers."""

from typing import Protocol, runtime_checkable

from tilewise.problem.call import Arrays, Call
from tilewise.problem.record import Record


class Backend(Protocol):
    """A back end's kernels for one structure, built as `Backend(signature, call, memory)`.

    It serves every call of that structure, from any thread, and keeps none of their arrays. The
    shapes of a call have been checked, and `record` holds them. The contents of its indices have
    not: a back end checks those before it writes anything. Each index is an int, a NumPy array or
    an array of the inputs' framework, of any integer type.
    """

    def forward(self, call: Call, record: Record, outputs: Arrays) -> None:
        """Append `k_new` and `v_new` if given, then fill `outputs`, which are contiguous."""

    def backward(self, call: Call, record: Record, upstream: Arrays, gradients: Arrays) -> None:
        """Fill `gradients`, which are named after their inputs.

        They are contiguous and of `Problem.gradient_shape`. Those of q, k and v have the dtype of q
        or its accumulator's, and the rest the accumulator's. `upstream` has "row_max", "row_sum",
        "unrounded", "d_out" and perhaps "d_lse". All but "d_out" are contiguous.
        """


@runtime_checkable
class TangentBackend(Backend, Protocol):
    """A back end that also gives the tangents of both passes. That of the array `x` is `t_x`.

    If `upstream` has tangents, `backward` fills `gradients` with the gradients' tangents. It then
    needs "t_unrounded" and "t_lse", which must belong to the inputs' tangents.
    """

    def forward_tangent(self, call: Call, record: Record, given: Arrays, results: Arrays) -> None:
        """Fill `results`: "t_out", "t_lse" and perhaps "t_unrounded", which are contiguous.

        `given` has "row_max", "row_sum", "unrounded" and the tangents of some inputs. It may also
        have "t_row_max", an estimate of "t_lse" that makes "t_out" more accurate.
        """
