"""Steps on int32 words that hold one bit for each of 32 things."""

import triton
import triton.language as tl


@triton.jit
def place_of(bit: tl.tensor) -> tl.tensor:
    """Of a word's only set bit, from its exponent as a float; negative if none is set."""
    return ((bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127


@triton.jit
def lowest_bit(words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its place, and the words without it."""
    lowest = words & -words
    return place_of(lowest), words ^ lowest


@triton.jit
def bit_count(words: tl.tensor) -> tl.tensor:
    bits = words.to(tl.uint32, bitcast=True)
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return (((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)
