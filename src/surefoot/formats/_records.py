"""Splits delimited text into records of cells, finding its encoding and delimiter on the way."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from itertools import islice

from surefoot.formats._cells import Cell, classify
from surefoot.formats._options import Options
from surefoot.formats._source import Source

# The line on which a record starts, counting from 1, and its cells.
Record = tuple[int, list[str]]

# In order of preference. A space stands for any run of white space.
_DELIMITERS = ("\t", ";", ",", "|", " ")
# UTF-32's mark begins with UTF-16's, so it goes first.
_MARKED = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Enough for a row of several hundred thousand numbers. It keeps a file with no line ends from
# filling memory.
_LONGEST_LINE = 1 << 23
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 1 << 17
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')


class DelimitedText:
    """A text file whose records can be gone through any number of times."""

    def __init__(self, source: Source, options: Options) -> None:
        self.source = source
        self.options = options
        self.notes: list[str] = []
        self.encoding = options.encoding or self._find_encoding()
        # The limit is the process's own, and its default is too low for an embedding in one cell.
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))

    def lines(self) -> Generator[str, None, None]:
        self.source.file.seek(0)
        text = io.TextIOWrapper(self.source.file, self.encoding, newline="")
        try:
            line = text.readline(_LONGEST_LINE).removeprefix("\ufeff")
            while line:
                if len(line) >= _LONGEST_LINE - 1:
                    raise self.source.error(f"a line is over {_LONGEST_LINE:,} characters long")
                yield line
                line = text.readline(_LONGEST_LINE)
        except UnicodeError as error:
            raise self.source.error(
                f"the text is cut short or is not {self.encoding} ({error}). "
                f"Name its encoding with {self.options.spell('encoding')}"
            ) from error
        finally:
            # Otherwise the wrapper would close the file.
            if not self.source.file.closed:
                text.detach()

    def sample(self) -> list[str]:
        """The first lines: enough to get past a title, and few where they are long."""
        sample, size = [], 0
        for line in islice(self.lines(), _SAMPLE_LINES):
            sample.append(line)
            size += len(line)
            if size > _SAMPLE_CHARACTERS and len(sample) > 8:
                break
        return sample

    def records(self, delimiter: str) -> Iterator[Record]:
        """Every record, blank ones too. Quotes that do not pair up are an error."""
        if delimiter == " ":
            yield from enumerate(map(_split_on_spaces, self.lines()), 1)
            return
        last = ""

        def remembered() -> Iterator[str]:
            nonlocal last
            for line in self.lines():
                last = line
                yield line

        # Only the strict parser notices a stray quote, which would swallow the rows after it.
        reader = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=True, strict=True)
        start = 1
        while True:
            try:
                for cells in reader:
                    yield start, cells
                    start = reader.line_num + 1
                return
            except csv.Error as error:
                # Within one line, text or spaces after a closing quote do no harm.
                again = list(islice(split([last, ""], delimiter), 2))
                if reader.line_num != start or len(again) != 2:
                    raise self.source.error(
                        f"line {start:,} opens a quote that is not closed properly, so the file "
                        f"is cut short or has a stray quote ({error})"
                    ) from error
                yield start, again[0][1]
                start += 1

    def _find_encoding(self) -> str:
        head = self.source.bytes_at(0, 4096)
        for mark, encoding in _MARKED:
            if head.startswith(mark):
                return encoding
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) * 4 > len(head) and min(even, odd) * 50 < len(head):
            return "utf-16-be" if even > odd else "utf-16-le"
        if len(re.findall(rb"[\0-\x08\x0e-\x19]", head)) > max(2, len(head) // 25):
            raise self.source.error(
                "this is not text, nor a binary format that surefoot knows. Formats that do not "
                "name themselves need their suffix: .fvecs, .bvecs, .ivecs, .fbin, .u8bin, "
                ".i8bin or .ibin"
            )
        decoder = codecs.getincrementaldecoder("utf-8")()
        self.source.file.seek(0)
        try:
            while block := self.source.file.read(1 << 20):
                decoder.decode(block)
            decoder.decode(b"", final=True)
        except UnicodeError:
            self.notes.append(
                "the text is not UTF-8, so it was read as Windows-1252; "
                f"{self.options.spell('encoding')} names another"
            )
            return "cp1252"
        return "utf-8"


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
    return line.removeprefix("# ").split()


def is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()


def find_delimiter(sample: list[str]) -> str:
    """The delimiter under which most of the sample's characters fall into cells of numbers."""
    hint = _EXCEL_HINT.fullmatch(sample[0]) if sample else None
    if hint and hint[1] in _DELIMITERS:
        return hint[1]
    scores = {",": (-1, 0)}
    for delimiter in _DELIMITERS:
        rows = [cells for _, cells in split(sample, delimiter) if not is_blank(cells)]
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        # The later rows are past any title.
        later = rows[len(rows) // 2 :][:20]
        if sum(len(cells) > 1 for cells in later) * 2 < len(later) or not later:
            continue
        kinds = [(cell, classify(cell)) for cells in later for cell in cells]
        texts = sum(kind is Cell.TEXT for _, kind in kinds)
        # Spaces also stand between words and between groups of digits.
        if delimiter == " " and (texts * 2 > len(kinds) or max(scores.values())[0] > 0):
            continue
        digits = sum(len(cell.strip()) for cell, kind in kinds if kind is not Cell.TEXT)
        scores.pop(delimiter, None)
        scores[delimiter] = (digits, max(widths.values()))
    return max(scores, key=scores.__getitem__)
