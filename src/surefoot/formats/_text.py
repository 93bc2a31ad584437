"""A file's text, in the encoding that charset-normalizer finds for it."""

import codecs
import io
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import TextIO

from charset_normalizer import from_bytes

from surefoot.formats._options import Options
from surefoot.formats._source import Source

# Enough for a row of several hundred thousand numbers. It keeps a file with no line ends from
# filling memory.
LONGEST_LINE = 1 << 23
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_ENCODINGS += ["cp1252", "cp1251", "gb18030", "cp932"]
_NUMBERS = re.compile(rb"(?:[-+.,; \t0-9]{4}){16,}")


def encoding_of(lines: Iterable[bytes]) -> str:
    """A file may be larger than memory, so the library gets the words that are not UTF-8."""
    others = (line for line in lines if 0 in line or line.decode(errors="ignore").encode() != line)
    sample = _NUMBERS.sub(b"    ", b"".join(islice(others, 256)))
    sample += bytes(-len(sample) % 4 * (0 in sample))  # whole units of UTF-16 and UTF-32
    best = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=math.inf).best()
    return best.encoding if best else "utf_8"


def encoding_notes(encoding: str, options: Options) -> list[str]:
    if options.encoding or encoding.startswith("utf"):
        return []
    option = options.spell("encoding")
    return [f"the text is not UTF-8, so it was read as {encoding}; {option} names another"]


class Text:
    """A text file that can be gone through any number of times."""

    def __init__(self, source: Source, options: Options, errors: str = "strict") -> None:
        self.source = source
        self.options = options
        self._errors = errors
        self._start = len(codecs.BOM_UTF8) if source.bytes_at(0, 3) == codecs.BOM_UTF8 else 0
        source.file.seek(self._start)
        lines = iter(partial(source.file.readline, 1 << 20), b"")
        self.encoding = options.encoding or encoding_of(lines)
        self.notes = encoding_notes(self.encoding, options)

    @contextmanager
    def opened(self) -> Iterator[TextIO]:
        self.source.file.seek(self._start)
        text = io.TextIOWrapper(self.source.file, self.encoding, self._errors, newline="")
        try:
            if text.read(1) != "\ufeff":
                text.seek(self._start)
            yield text
        except UnicodeError as error:
            raise self.source.error(
                f"the text is cut short or is not {self.encoding} ({error}). "
                f"Name its encoding with {self.options.spell('encoding')}"
            ) from error
        finally:
            # Otherwise the wrapper would close the file.
            if not self.source.file.closed:
                text.detach()

    def lines_of(self, text: TextIO) -> Iterator[str]:
        while line := text.readline(LONGEST_LINE):
            if len(line) == LONGEST_LINE:
                raise self.source.error(f"a line is over {LONGEST_LINE:,} characters long")
            yield line

    def lines(self) -> Iterator[str]:
        with self.opened() as text:
            yield from self.lines_of(text)


def ascii_head(source: Source, size: int) -> bytes:
    """The first bytes, in which ASCII reads the same whatever the encoding, to tell the format."""
    return source.bytes_at(0, size).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff")
