"""The ways in which people and spreadsheets write a number in a cell."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from itertools import filterfalse

import numpy as np
from numpy.typing import NDArray

from surefoot.formats import _lists

MARKS = (".", ",")


class Cell(Enum):
    NUMBER = auto()  # The same under either decimal mark: 12
    POINT = auto()  # A number only under a decimal point: 12.5 or 1,234.5
    COMMA = auto()  # A number only under a decimal comma: 12,5 or 1.234,5
    AMBIGUOUS = auto()  # A different number under each: 1,234
    QUANTITY = auto()  # Meant as a number, but with a sign that changes its meaning: $5 or 5%
    LIST = auto()
    VECTOR_LIKE = auto()  # Perhaps a vector, and perhaps not readable: 1.5 2.5 or base64
    FRAGMENT = auto()  # An end of a list that a delimiter has split: [1.5
    MISSING = auto()
    TEXT = auto()


_MISSING = re.compile(
    r"|[-.?\u2013\u2014]+|n\.?/?a\.?|<na>|null|none|nil|missing|unknown|\\n"
    r"|[-+]?(nan|inf|infinity|\u221e)|#[a-z/0]+[!?]?|#+",
    re.IGNORECASE,
)
# A quick test for most of the cells that `classify` calls text.
is_word = re.compile(
    rf"(?=[^\W\d])(?!(?:{_MISSING.pattern}|true|false)\s*\Z|{_lists.LETTER_FIRST})", re.IGNORECASE
).match
_BOOLEANS = {"false": 0.0, "true": 1.0}
_QUANTITY = re.compile(r"-?[$€£¥₹] ?-?[\d.,]+|-?[\d., \xa0\u202f]+[$€£¥₹%]")
# The typographic minus, full-width forms, and the spaces and apostrophes that group digits.
_TO_ASCII = {
    **{code: code - 0xFEE0 for code in range(0xFF0B, 0xFF1A)},
    **str.maketrans("\u2212\xa0\u202f\u2009\u2019", "-   '"),
}


def _plain(mark: str) -> str:
    return rf"[-+]?+(?:[0-9]++(?:[{mark}][0-9]*+)?+|[{mark}][0-9]++)(?:[eE][-+]?+[0-9]++)?+"


def _grouped(mark: str, group: str) -> re.Pattern[str]:
    # Threes, or the twos and a last three of India.
    return re.compile(
        rf"[-+]?(?:[1-9]\d{{0,2}}([{group} '])\d{{3}}(?:\1\d{{3}})*"
        rf"|[1-9]\d?(?:[{group}]\d\d)+,\d{{3}})(?:[{mark}]\d*)?",
        re.ASCII,
    )


class NumberFormat:
    """One way to write a number, with or without spaces around it."""

    def __init__(self, pattern: str) -> None:
        self.fits = re.compile(rf" *+{pattern} *+").fullmatch
        self._fits_run = re.compile(rf"(?: *+{pattern} *+\0)*+").fullmatch

    def fits_all(self, cells: Sequence[str]) -> bool:
        # One match over them all, each followed by a NUL, is several times faster than one each.
        run = "\0".join(cells) + "\0"
        return bool(self._fits_run(run)) and run.count("\0") == len(cells)

    def mismatches(self, cells: Sequence[str]) -> list[str]:
        return [] if self.fits_all(cells) else list(filterfalse(self.fits, cells))


PLAIN = {mark: NumberFormat(_plain(mark)) for mark in MARKS}
WHOLE = NumberFormat(r"[-+]?+[0-9]++")
WHOLE_OR_AMBIGUOUS = NumberFormat(r"[-+]?+(?:[1-9][0-9]{0,2}+[.,][0-9]{3}|[0-9]++)")
_BARE = {mark: re.compile(_plain(mark)) for mark in MARKS}
_GROUPED = {".": _grouped(".", ","), ",": _grouped(",", ".")}
_UNGROUP = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}


def number(cell: str, mark: str) -> float | None:
    """The cell's value when `mark` is the decimal mark, or None."""
    text = cell.strip()
    if text[:1].isalpha() and (text := _lists.scalar_inside(text))[:1].isalpha():
        return _BOOLEANS.get(text.lower())
    if not text.isascii():
        text = text.translate(_TO_ASCII)
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    elif text.endswith("-"):
        text = f"-{text[:-1]}"
    if _BARE[mark].fullmatch(text) or _GROUPED[mark].fullmatch(text):
        return float(text.translate(_UNGROUP[mark]))
    return None


def classify(cell: str) -> Cell:
    text = cell.strip()
    point, comma = number(text, "."), number(text, ",")
    if point is not None and comma is not None:
        return Cell.NUMBER if point == comma else Cell.AMBIGUOUS
    if point is not None or comma is not None:
        return Cell.POINT if comma is None else Cell.COMMA
    if _MISSING.fullmatch(text):
        return Cell.MISSING
    if _QUANTITY.fullmatch(text):
        return Cell.QUANTITY
    if _lists.is_list(text):
        return Cell.LIST
    if _lists.is_vector_like(text):
        return Cell.VECTOR_LIKE
    return Cell.FRAGMENT if _lists.is_fragment(text) else Cell.TEXT


def are_short_vectors(cells: Sequence[object]) -> bool:
    """Whether each is like `34;82;33` and of one length, though one alone would be text."""
    texts = []
    for cell in filter(None, cells):
        if not (isinstance(cell, str) and _lists.is_few_whole_numbers(cell)):
            return False
        texts.append(cell)
    lengths = {len(_lists.list_items(text)) for text in texts}
    return len(lengths) == 1 and Cell.TEXT in map(classify, texts)


def numbers(cells: Sequence[str], mark: str) -> NDArray[np.float64]:
    """The cells' values, with NaN for each that is not a number."""
    plain = PLAIN[mark]
    if plain.fits_all(cells):
        return plain_numbers(cells, mark)
    values = [
        float(cell.replace(",", ".")) if plain.fits(cell) else number(cell, mark) for cell in cells
    ]
    return np.array(values, np.float64)  # None becomes NaN.


def plain_numbers(cells: Sequence[str], mark: str) -> NDArray[np.float64]:
    """The values of cells that are known to be `PLAIN`."""
    if mark == ",":
        cells = "\0".join(cells).replace(",", ".").split("\0")
    return np.fromiter(map(float, cells), np.float64, len(cells))
