"""Finds a table's delimiter, and where it begins: past any title, at its header or first row."""

import re
from collections import Counter, defaultdict
from itertools import pairwise, starmap
from typing import NamedTuple, TypeVar

from surefoot._errors import BadValueError
from surefoot.formats._cells import Cell, classify, is_word, number
from surefoot.formats._columns import simplify
from surefoot.formats._lists import is_few_whole_numbers, list_items
from surefoot.formats._options import Options
from surefoot.formats._records import Record, is_blank, split
from surefoot.formats._source import Source

_T = TypeVar("_T")

# In order of preference. A space stands for any run of white space.
_DELIMITERS = ("\t", ";", ",", "|", " ")
_ONE_VECTOR = re.compile(r"[\w.]*+[\[(]++[^\[\]()\t]*+[\])]++")
_HEADER_WORDS = re.compile(
    r"(sample|name|label|class|key|id|index|item|wavelength|wavenumber|spectrum|frequency|time)"
    r"s?(id|name|no)?|unnamed:0"
)
# What is left of a quoted cell that another delimiter opens and this one has split.
_OPEN_QUOTE = re.compile(r'[,;|\t] ?"[^"]*+\Z')
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')


class AmbiguousHeaderError(BadValueError):
    """The first line may as well be a row."""


class Layout(NamedTuple):
    line: int  # Of the header, or of the first row where there is none.
    names: list[str] | None
    width: int
    least_width: int  # Without the blank cells that a trailing delimiter adds.
    notes: list[str]


class _Row(NamedTuple):
    line: int
    cells: list[str]
    after_blank: bool

    @property
    def filled(self) -> int:
        """How many cells hold something, counting the blank corner above an index column."""
        return 1 + sum(map(bool, self.cells[1:]))

    def at(self, positions: list[int]) -> list[str]:
        """Its cells at those of `positions` that it has."""
        return [self.cells[position] for position in positions if position < len(self.cells)]


def find_delimiter(sample: list[str]) -> str:
    """The one that keeps quotes whole, then gives rows of one length, then the most digits."""
    hint = _EXCEL_HINT.fullmatch(sample[0]) if sample else None
    if hint and hint[1] in _DELIMITERS:
        return hint[1]
    lines = _later_rows([line.strip() for line in sample if line.strip()])
    if lines and all(_is_one_vector(line) for line in lines):
        return "\t"  # It splits none of them.
    scores: dict[str, tuple[bool, bool, int]] = {}
    # The delimiters that give a header, and whether one column below it holds vectors.
    headed: dict[str, bool] = {}
    for delimiter in _DELIMITERS:
        rows = [cells for _, cells in split(sample, delimiter) if not is_blank(cells)]
        later = _later_rows(rows)
        if not later or sum(len(cells) > 1 for cells in later) * 2 < len(later):
            continue
        kinds = [(cell, _kind(cell)) for cells in later for cell in cells]
        texts = sum(kind is Cell.TEXT for _, kind in kinds)
        # Spaces also stand between words and between groups of digits.
        another_gives_numbers = any(digits for *_, digits in scores.values())
        if delimiter == " " and (texts * 2 > len(kinds) or another_gives_numbers):
            continue
        width, alike = Counter(map(len, later)).most_common(1)[0]
        digits = sum(starmap(_characters_in_numbers, kinds))
        split_quotes = sum(_is_split_quote(cell, delimiter, sample) for cell, _ in kinds)
        scores[delimiter] = (split_quotes < len(later), alike >= 0.8 * len(later), digits)
        above = (cells for cells in rows[: len(rows) // 2][:20] if len(cells) == width)
        if any(map(_are_names, above)):
            vectors = sum(kind is Cell.VECTOR_LIKE for _, kind in kinds)
            headed[delimiter] = vectors <= len(later) < vectors * 2 and all(scores[delimiter][:2])
    best = max(scores, key=scores.__getitem__, default=",")
    if not headed or best in headed or best in sample[0]:
        return best
    # 1,34;82;33 is three numbers with a decimal comma, but not below `id,embedding`.
    return next(filter(headed.get, headed), best)


def _is_split_quote(cell: str, delimiter: str, sample: list[str]) -> bool:
    """A quote within a quoted cell is doubled, so such a cell is not in the sample as it is."""
    return bool(_OPEN_QUOTE.search(cell)) and any(cell + delimiter in line for line in sample)


def _kind(cell: str) -> Cell:
    kind = classify(cell)
    return Cell.VECTOR_LIKE if kind is Cell.TEXT and is_few_whole_numbers(cell) else kind


def _are_names(cells: list[str]) -> bool:
    """Whether all are words, but for the blank corner above an index column."""
    return all(map(is_word, map(str.strip, cells if cells[0] else cells[1:])))


def _characters_in_numbers(cell: str, kind: Cell) -> int:
    if kind is Cell.VECTOR_LIKE:  # Its separators do not count, as they may be the delimiter.
        return sum(len(item.strip()) for item in list_items(cell))
    return 0 if kind in (Cell.TEXT, Cell.FRAGMENT) else len(cell.strip())


def _is_one_vector(line: str) -> bool:
    return bool(_ONE_VECTOR.fullmatch(line)) and classify(line) in (Cell.LIST, Cell.VECTOR_LIKE)


def is_numeric_header(name: str, values: list[float]) -> bool:
    """Whether a line is like `sample 400.5 401.0`."""
    return _is_header_word(name) and _is_monotonic(values)


def _is_header_word(text: str) -> bool:
    """Whether it is a usual name for a column that names the rows."""
    return bool(_HEADER_WORDS.fullmatch(simplify(text)))


def _later_rows(rows: list[_T]) -> list[_T]:
    """A few of a sample's rows, from far enough down to be past a title and the header."""
    return rows[len(rows) // 2 :][:20]


def find_layout(source: Source, options: Options, sample: list[Record]) -> Layout:
    rows = [
        _Row(line, [cell.strip() for cell in cells], is_blank(above))
        for (_, above), (line, cells) in pairwise([(0, []), *sample])
        if not is_blank(cells)
    ]
    if not rows:
        raise source.error("the file begins with nothing but blank lines")
    if options.header:
        start = next((at for at, row in enumerate(rows) if row.line == options.header), None)
        if start is None:
            raise source.error(f"no header starts on line {options.header}")
        named = True
    elif options.header == 0:
        start, named = 0, False
    else:
        start, named = _Guess(source, options, rows).start()

    line, cells, _ = rows[start]
    notes = []
    if start:
        title = _shorten(" ".join(filter(None, rows[0].cells)))
        notes.append(f"skipped what is above line {line}, beginning {title!r}")
    if options.header is None and not named:
        notes.append(f"found no header, so line {line} is the first row")
    if options.header is None and named and classify(cells[-1]) is Cell.NUMBER:
        notes.append(f"took line {line} as the header; {options.spell('header')} 0 makes it a row")
    least_width = max(position for position, cell in enumerate(cells) if cell) + 1
    names = [cells[0].removeprefix("# "), *cells[1:]] if named else None
    return Layout(line, names, len(cells), least_width, notes)


def _shorten(text: str) -> str:
    return text if len(text) <= 40 else f"{text[:37]}..."


class _Guess:
    """Tells a header from a row by what it holds in the columns that hold numbers further down."""

    def __init__(self, source: Source, options: Options, rows: list[_Row]) -> None:
        self.source = source
        self.options = options
        self.rows = rows
        later = _later_rows(rows)
        self.usual_fill = Counter(row.filled for row in later).most_common(1)[0][0]
        votes: Counter[int] = Counter()
        for row in later:
            for position, kind in enumerate(map(_kind, row.cells)):
                if kind is not Cell.MISSING:
                    votes[position] += -1 if kind is Cell.TEXT else 2
        self.numeric = sorted(position for position, vote in votes.items() if vote > 0)

    def start(self) -> tuple[int, bool]:
        """The row at which the table starts, and whether it is a header."""
        rows = self.rows
        first_data = next((at for at, row in enumerate(rows) if self._is_data(row)), len(rows))
        for at, row in enumerate(rows[: first_data + 1]):
            if self._has_requested_names(row):
                return at, True
        if not self.numeric:
            return next(at for at, row in enumerate(rows) if row.filled >= self.usual_fill), True
        headers = [at for at in range(first_data) if self._is_header(rows[at])]
        if headers:
            fullest = max(rows[at].filled for at in headers)
            headers = [at for at in headers if rows[at].filled == fullest]
            # Text below the header is a faulty row, to be reported; a title stands apart.
            start = next((at for at in headers[::-1] if rows[at].after_blank), headers[0])
            self._check_one_level(start)
            return start, True
        start = 0
        while start < min(first_data, len(rows) - 1) and self._is_title(start, first_data):
            start += 1
        if self._is_numbered_header(start):
            return start, True
        if sign := self._sign_of_header(start):
            raise self._doubt(rows[start], sign)
        return start, False

    def _check_one_level(self, at: int) -> None:
        """pandas writes a header of two levels as `a,a,b,b` above `0,1,0,1`."""
        header, row, *below = self.rows[at : at + 22] + self.rows[-1:]
        groups = defaultdict(list)
        for position in self.numeric:
            if position < len(header.cells) and header.cells[position]:
                groups[header.cells[position]].append(position)
        repeated = [positions for positions in groups.values() if len(positions) > 1]
        starts = {_counts_from(row, positions) for positions in repeated}
        if not repeated or None in starts:
            return
        cells = (cell for other in below for cell in other.at(repeated[0]))
        if starts == {0} or not all(map(str.isdigit, cells)):
            raise AmbiguousHeaderError(
                f"{self.source.name}: line {row.line} numbers the columns that share a name, so it "
                f"may be the header's second line. Set {self.options.spell('header')} to "
                f"{row.line} if it is, or to {header.line} if it is a row"
            )

    def _count(self, row: _Row) -> tuple[int, int]:
        """How many of the numeric columns hold numbers in this row, and how many hold text."""
        kinds = list(map(_kind, row.at(self.numeric)))
        texts = kinds.count(Cell.TEXT)
        return len(kinds) - texts - kinds.count(Cell.MISSING), texts

    def _is_data(self, row: _Row) -> bool:
        return self._count(row)[0] * 2 > len(self.numeric) and row.filled * 2 > self.usual_fill

    def _is_header(self, row: _Row) -> bool:
        texts = self._count(row)[1]
        corner = self.numeric[0] == 0 and not row.cells[0]
        return texts > 0 and (texts + corner) * 2 > len(self.numeric)

    def _is_title(self, at: int, first_data: int) -> bool:
        row = self.rows[at]
        apart = any(below.after_blank for below in self.rows[at + 1 : first_data + 1])
        return (
            classify(row.cells[0]) is Cell.TEXT
            and row.filled < self.usual_fill
            and (apart or not self._count(row)[0])
        )

    def _has_requested_names(self, row: _Row) -> bool:
        data = self.options.inherits("columns")
        requested = (data and data.columns) or self.options.columns
        names = {
            simplify(name)
            for name in requested or [self.options.id_column or 0]
            if isinstance(name, str) and classify(name.replace("-", "")) is Cell.TEXT
        }
        # A title of one word may be a column's name too.
        full = row.filled * 2 > self.usual_fill
        return full and bool(names) and names <= set(map(simplify, row.cells))

    def _is_numbered_header(self, at: int) -> bool:
        """Whether a row of numbers is a header: pandas' 0, 1, 2, or a run of years."""
        row, below = self.rows[at], self.rows[at + 1 :][:20]
        corner = not row.cells[0]
        positions = [it for it in self.numeric if it < len(row.cells) and (it or not corner)]
        first = _counts_from(row, positions)
        if first is None or not below or not (first == 0 or 1900 <= first <= 2100):
            return False
        if corner:
            return True
        if len(positions) < 2:
            return False
        cells = [cell for other in below for cell in other.at(positions)]
        if not any(cell.lstrip("+-").isdigit() for cell in cells):
            return True
        if len(positions) == 2 or _counts_from(below[0], positions) is not None:
            return False
        raise self._doubt(row, f"counts {first}, {first + 1}, {first + 2}")

    def _sign_of_header(self, at: int) -> str | None:
        """Why a row of numbers may be the columns' names, as wavelengths or times are."""
        row, below = self.rows[at], self.rows[at + 1 :][:20]
        if not below:
            return None
        name, names = row.cells[0], [other.cells[0] for other in below]
        if _is_header_word(name) and not any(map(_is_header_word, names)):
            return f"begins with {name!r}"
        positions = [it for it in self.numeric if it or name]
        values, others = _values(row, positions), [_values(it, positions) for it in below]
        if len(values) < 2 or not _is_monotonic(values):
            return None
        if not name and all(names):
            return "has no first cell, and its numbers are in order"
        if len(values) >= 8 and not any(map(_is_monotonic, others)):
            return "has its numbers in order, unlike the lines below"
        rest = [value for other in others for value in other]
        if rest and (len(values) > 2 or 0 not in self.numeric):
            gap = max(min(values) - max(rest), min(rest) - max(values))
            if gap > 10 * (max(rest) - min(rest)) > 0:
                return "has numbers far from all those below"
        return None

    def _doubt(self, row: _Row, sign: str) -> AmbiguousHeaderError:
        return AmbiguousHeaderError(
            f"{self.source.name}: line {row.line} {sign}, so it may be a header or a row. Set "
            f"{self.options.spell('header')} to {row.line} for a header, or to 0 for none"
        )


def _values(row: _Row, positions: list[int]) -> list[float]:
    readings = ((number(cell, "."), number(cell, ",")) for cell in row.at(positions))
    values = (comma if point is None else point for point, comma in readings)
    return [value for value in values if value is not None]


def _is_monotonic(values: list[float]) -> bool:
    return all(a < b for a, b in pairwise(values)) or all(a > b for a, b in pairwise(values))


def _counts_from(row: _Row, positions: list[int]) -> int | None:
    """The first of the row's cells at `positions`, if they are consecutive whole numbers."""
    cells = row.at(positions)
    if not cells or not (cells[0].isascii() and cells[0].isdigit() and len(cells[0]) < 10):
        return None
    first = int(cells[0])
    return first if cells == [str(first + step) for step in range(len(cells))] else None
