"""What becomes of a product's sums."""

from dataclasses import dataclass

from tilewise.cpu.simd.memory import Index, Pointer
from tilewise.cpu.simd.values import Value, fma, where


@dataclass(frozen=True)
class Epilogue:
    """C = A B * scale, or C = C * rescale + A B if it `adds`."""

    adds: bool = False
    scale: Value | None = None
    # A number for each column. A negative one marks a column of C that is not yet written.
    rescale: Pointer | None = None

    def apply(self, total: Value, old: Pointer, column: Index) -> Value:
        """The vector of C at `old`, given that vector of A B.

        C joins last, so rounding errors pile up over a tile and over the tiles, not over all keys.
        """
        lanes = total.type.lanes
        if not self.adds:
            return total if self.scale is None else total * self.scale
        if self.rescale is None:
            return total + old.load(lanes)
        factor = (self.rescale + column).load(lanes)
        return fma(where(factor < 0.0, 0.0, old.load(lanes)), factor, total)
