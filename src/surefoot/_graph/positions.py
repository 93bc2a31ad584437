"""Symbolic positions in arrays. A view only rewrites a position, which is what makes it free.

A position is a sum of atoms with positive factors, so its range is always known. Splitting it
into coordinates and joining those again gives back the same expression, by which fusion sees that
a chain of reshapes reads just the element that its kernel is writing.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from surefoot._protocols.ir import Shape


@dataclass(frozen=True, eq=False)
class Atom:
    """A number in [0, high]: a "counter", or one of the index operations of `Let` on `base`."""

    serial: int
    kind: str
    base: "Position"
    detail: Any
    high: int
    fold: "Atom | None"
    """The counter of the fold in which it varies. For that counter itself, `detail` is "fold"."""
    indirect: bool
    """Whether it depends on data."""


class Position(NamedTuple):
    terms: tuple[tuple[Atom, int], ...] = ()
    offset: int = 0

    @property
    def high(self) -> int:
        return self.offset + sum(atom.high * factor for atom, factor in self.terms)

    @property
    def fold(self) -> Atom | None:
        for atom, _ in self.terms:
            if atom.fold is not None or atom.detail == "fold":
                return atom.fold or atom
        return None

    @property
    def indirect(self) -> bool:
        return any(atom.indirect for atom, _ in self.terms)

    @property
    def lone(self) -> Atom | None:
        """The atom that it consists of, if it is no more than that."""
        if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.offset:
            return self.terms[0][0]
        return None


ZERO = Position()


class Algebra:
    """Makes each atom once, so that equal positions compare equal cheaply."""

    def __init__(self) -> None:
        self._atoms: dict[tuple[Any, ...], Atom] = {}

    def element(self, size: int) -> Position:
        """The element that a kernel of this size is writing."""
        return self._atom("counter", ZERO, "element", size - 1)

    def counter(self, extent: int) -> Position:
        """The loop counter of a new fold."""
        return self._atom("counter", Position((), len(self._atoms)), "fold", extent - 1)

    def axis(self, name: str, length: int) -> Position:
        """A coordinate in a product's operand."""
        return self._atom("counter", ZERO, name, length - 1)

    def lookup(self, node: int, at: Position, length: int) -> Position:
        """The value of an integer node."""
        return self._atom("lookup", at, node, length - 1)

    def mirror(self, x: Position, length: int) -> Position:
        if not x.terms:
            return Position((), length - 1 - x.offset)
        return self._atom("mirror", x, length - 1, length - 1)

    def window(self, x: Position, start: int, length: int) -> Position:
        if start <= x.offset and x.high < start + length:
            return Position(x.terms, x.offset - start)
        return self._atom("window", x, (start, length), length - 1)

    def split(self, x: Position, shape: Shape) -> list[Position]:
        coordinates, stride = [], math.prod(shape)
        for length in shape:
            stride //= length
            coordinates.append(self._modulo(self._divide(x, stride), length))
        return coordinates

    def join(self, coordinates: Sequence[Position], shape: Shape) -> Position:
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return self.total(zip(coordinates, strides, strict=True))

    def total(self, parts: Iterable[tuple[Position, int]], offset: int = 0) -> Position:
        factors: dict[Atom, int] = {}
        for part, scale in parts:
            offset += part.offset * scale
            for atom, factor in part.terms:
                factors[atom] = factors.get(atom, 0) + factor * scale
        digits = [atom for atom in factors if atom.kind == "digit"]
        for low in digits:
            divisor, modulus = low.detail
            for high in digits if modulus else ():
                follows = high.base == low.base and high.detail[0] == divisor * modulus
                if follows and factors[high] == factors[low] * modulus:
                    both = self._digit(
                        low.base, divisor, high.detail[1] and high.detail[1] * modulus
                    )
                    rest = tuple(item for item in factors.items() if item[0] not in (low, high))
                    return self.total([(Position(rest), 1), (both, factors[low])], offset)
        return Position(tuple(sorted(factors.items(), key=lambda item: item[0].serial)), offset)

    def _divide(self, x: Position, divisor: int) -> Position:
        if divisor == 1:
            return x
        whole, rest = _divmod(x, divisor)
        if rest.high < divisor:
            return whole
        for common in sorted({math.gcd(factor, divisor) for _, factor in rest.terms} - {1}):
            upper, lower = _divmod(rest, common)
            if lower.high < common:
                return self.total([(whole, 1), (self._divide(upper, divisor // common), 1)])
        atom = rest.lone
        if atom and atom.kind == "digit" and (atom.detail[1] or 0) % divisor == 0:
            inner, modulus = atom.detail
            quotient = self._digit(atom.base, inner * divisor, modulus and modulus // divisor)
        else:
            quotient = self._digit(rest, divisor, None)
        return self.total([(whole, 1), (quotient, 1)])

    def _modulo(self, x: Position, modulus: int) -> Position:
        rest = _divmod(x, modulus)[1]
        if rest.high < modulus:
            return rest
        for common in sorted({math.gcd(factor, modulus) for _, factor in rest.terms} - {1}):
            upper, lower = _divmod(rest, common)
            if lower.high < common:
                return self.total([(self._modulo(upper, modulus // common), common), (lower, 1)])
        atom = rest.lone
        if atom and atom.kind == "digit" and (atom.detail[1] or 0) % modulus == 0:
            return self._digit(atom.base, atom.detail[0], modulus)
        return self._digit(rest, 1, modulus)

    def _digit(self, x: Position, divisor: int, modulus: int | None) -> Position:
        high = x.high // divisor
        if modulus is not None and high >= modulus:
            return self._atom("digit", x, (divisor, modulus), modulus - 1)
        return x if divisor == 1 else self._atom("digit", x, (divisor, None), high)

    def _atom(self, kind: str, base: Position, detail: Any, high: int) -> Position:
        if high == 0:
            return ZERO
        key = (kind, base, detail, high)
        if key not in self._atoms:
            indirect = kind == "lookup" or base.indirect
            self._atoms[key] = Atom(len(self._atoms), *key, base.fold, indirect)
        return Position(((self._atoms[key], 1),))


def _divmod(x: Position, unit: int) -> tuple[Position, Position]:
    """(a, b) with x = a * unit + b, where a has every term that is a multiple of the unit."""
    whole = tuple((atom, factor // unit) for atom, factor in x.terms if factor % unit == 0)
    rest = tuple((atom, factor) for atom, factor in x.terms if factor % unit)
    return Position(whole, x.offset // unit), Position(rest, x.offset % unit)
