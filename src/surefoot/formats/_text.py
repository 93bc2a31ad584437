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
# The encodings to choose among, and how much less plausible each may look and still be chosen.
# A few names among numbers are too little language for the library's own ranking.
_MARKED = {"utf_16": 1e3, "utf_32": 1e3}
_NARROW = {"utf_8": 1e3, **_MARKED, "cp1252": 0.3, "cp1251": 0, "gb18030": 0, "cp932": 0}
_WIDE = {**_MARKED, "utf_16_le": 0, "utf_16_be": 0}
_NUMBERS = re.compile(rb"(?:[-+.,; \t0-9]{4}){2,}")


def encoding_of(lines: Iterable[bytes]) -> str:
    # A file may be larger than memory, and neither plain ASCII nor numbers say anything.
    telling = islice((line for line in lines if not line.isascii() or 0 in line), 256)
    sample = _NUMBERS.sub(b"    ", b"".join(telling))
    among = _WIDE if sample.count(0) * 4 > len(sample) else _NARROW
    matches = from_bytes(
        sample + bytes(-len(sample) % 4 * (0 in sample)),  # whole units of UTF-16 and UTF-32
        cp_isolation=list(among),
        threshold=math.inf,
        preemptive_behaviour=False,
    )
    chaos = {name: it.chaos for it in matches for name in it.could_be_from_charset}
    return min(among, key=lambda name: chaos.get(name, math.inf) - among[name])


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
