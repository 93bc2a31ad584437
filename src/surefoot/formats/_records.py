"""Splits delimited text into records of cells."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from surefoot.formats._blocks import Grid
from surefoot.formats._options import Options
from surefoot.formats._source import Source
from surefoot.formats._text import LONGEST_LINE, Text

# The line on which a record starts, counting from 1, and its cells.
Record = tuple[int, list[str]]

# How much is split at a time, which bounds the memory that cells take as objects.
PIECE_CHARACTERS = 1 << 18
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 1 << 17
_SPACED_CELL = re.compile(r'"((?:[^"]|"")*+)"(?!\S)|(\S+)')


class DelimitedText(Text):
    """A text file whose records can be gone through any number of times."""

    def __init__(self, source: Source, options: Options) -> None:
        super().__init__(source, options)
        head = source.bytes_at(0, 4096).decode(self.encoding, "replace")
        if len(re.findall("[\0-\x08\x0e-\x19]", head)) > max(2, len(head) // 25):
            raise source.error(
                "this is not text, nor a binary format that surefoot knows. Formats that do not "
                "name themselves need their suffix: .fvecs, .bvecs, .ivecs, .fbin, .f16bin, "
                ".u8bin, .i8bin or .ibin"
            )
        # The limit is the process's own, and its default is too low for an embedding in one cell.
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))

    def sample(self) -> list[str]:
        """The first lines: enough to get past a title, and few where they are long."""
        sample, size = [], 0
        for line in islice(self.lines(), _SAMPLE_LINES):
            sample.append(line)
            size += len(line)
            if size > _SAMPLE_CHARACTERS and len(sample) > 8:
                break
        return sample

    def pieces(self, delimiter: str, width: int, first_line: int) -> Iterator[Grid | list[Record]]:
        """The text from `first_line` on: as grids where it is regular, and records elsewhere."""
        with self.opened() as text:
            rest, line = self.lines_of(text), 1
            while piece := text.read(PIECE_CHARACTERS) + next(rest, ""):
                if line >= first_line and (grid := Grid.of(piece, line, delimiter, width)):
                    yield grid
                    line += len(grid.lines)
                else:
                    records, line = self._records(piece, rest, delimiter, line)
                    yield [record for record in records if record[0] >= first_line]

    def _records(
        self, piece: str, rest: Iterator[str], delimiter: str, first: int
    ) -> tuple[list[Record], int]:
        """The records that begin in `piece`, blank ones too, and the line after the last."""
        lines = io.StringIO(piece, newline="").readlines()
        if delimiter == " ":
            return list(enumerate(map(_split_on_spaces, lines), first)), first + len(lines)
        # Only the strict parser notices a stray quote, which would swallow the rows after it.
        reader = csv.reader(
            chain(lines, rest), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        records = []
        while (done := reader.line_num) < len(lines):
            try:
                cells = next(reader)
            except csv.Error as error:
                # Within one line, text or spaces after a closing quote do no harm.
                again = list(split([lines[done], ""], delimiter))
                if reader.line_num != done + 1 or len(again) != 2:
                    raise self.source.error(
                        f"line {first + done:,} opens a quote that is not closed properly, so the "
                        f"file is cut short or has a stray quote ({error})"
                    ) from error
                cells = again[0][1]
            records.append((first + done, cells))
        return records, first + reader.line_num


def split(lines: Iterable[str], delimiter: str) -> Iterator[Record]:
    """The records of a few lines, whatever their quotes are like."""
    if delimiter == " ":
        yield from enumerate(map(_split_on_spaces, lines), 1)
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error:
        return


def _split_on_spaces(line: str) -> list[str]:
    # numpy.savetxt writes its header after "# ".
    line = line.removeprefix("# ")
    if '"' not in line:
        return line.split()
    return [bare or quoted.replace('""', '"') for quoted, bare in _SPACED_CELL.findall(line)]


def is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()
