"""float8 (e4m3) as bytes, since chips before sm_89 have no such type."""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def decode(codes: tl.tensor, native: tl.constexpr) -> tl.tensor:
    """To float16, which holds every code exactly."""
    if native:
        x = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = codes.to(tl.uint16)
        magnitude = tl.where((wide & 0x7F) == 0x7F, 0x7E00, (wide & 0x7F) << 7)
        bits = (magnitude | ((wide & 0x80) << 8)).to(tl.uint16)
        x = bits.to(tl.float16, bitcast=True) * 256  # the exponents' biases differ by 8
    return x


@triton.jit
def encode(x: tl.tensor) -> tl.tensor:
    """The nearest code to a float32 within +-448, ties to even."""
    bits = tl.abs(x).to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    magnitude = tl.where(tl.abs(x) < 2.0**-6, nearest(tl.abs(x) * 2.0**9), normal)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(x == x, magnitude, 0x7F) | sign).to(tl.uint8)


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    """The nearest integer to a float32 within +-2**22, which the sum leaves in its low bits."""
    return (x + 1.5 * 2**23).to(tl.int32, bitcast=True) - 0x4B400000
