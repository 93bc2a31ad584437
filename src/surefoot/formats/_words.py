"""Word vectors: the text of GloVe, word2vec and fastText, and word2vec's binary form."""

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from surefoot._util.progress import advance
from surefoot.formats._layout import is_numeric_header
from surefoot.formats._options import Options
from surefoot.formats._source import Source
from surefoot.formats._spool import block_rows
from surefoot.formats._text import Text, ascii_head, encoding_notes, encoding_of
from surefoot.formats._vectors import Vectors

SUFFIXES = (".vec", ".w2v", ".emb", ".glove")

_HEADER = re.compile(rb"(?:\xef\xbb\xbf)? *(\d{1,15}) +(\d{1,9}) *\r?\n")
_SAMPLE_BYTES = 1 << 20
# A key may end in 66 or 2.0, but hardly in such a number.
_VALUE = re.compile(rb"[-+]?\d*\.\d{3,}(?:[eE][-+]?\d+)?")
# word2vec itself cuts words at 100 bytes; phrases and titles from other tools run longer.
_LONGEST_WORD = 1 << 12


def has_header(source: Source) -> bool:
    return _HEADER.match(_sample(source)) is not None


def looks_like_words(source: Source) -> bool:
    """Whether a text file with an unknown suffix has a word and then numbers on each line."""
    sample = _sample(source)
    lines = sample.split(b"\n", 20)[:20]
    rows = [tokens for line in lines if (tokens := line.split())]
    header = _HEADER.match(sample)
    if header and len(rows) > 1:
        return int(header[2]) > 1 and len(rows[1]) > int(header[2])
    return (
        bool(rows)
        and len(rows[0]) > 2
        and all(map(_is_number, rows[0][1:]))
        # A table's tabs, commas or semicolons would show on every line; a word is rarely one.
        and not all(re.search(rb"[\t,;|]", line) for line in lines if line.strip())
        and not is_numeric_header(rows[0][0].decode("latin-1"), list(map(float, rows[0][1:])))
        and sum(not _is_number(tokens[0]) for tokens in rows) * 2 > len(rows)
    )


def _sample(source: Source) -> bytes:
    """The first bytes, made to have one-byte spaces and to end their lines in LF."""
    sample = ascii_head(source, _SAMPLE_BYTES)
    return sample if b"\n" in sample else sample.replace(b"\r", b"\n")


def read_words(source: Source, options: Options) -> Vectors:
    header = _HEADER.match(_sample(source))
    if header is None:
        return _read_text(source, options, None, None)
    count, width = int(header[1]), int(header[2])
    # The shortest row is a one-letter word and one-digit numbers, in either form.
    if not width or count * (1 + 2 * width) > source.size:
        raise _unlike_header(source, count, width, f"{source.size:,} bytes")
    # In UTF-16, or with lines that end in CR, it can only be text.
    if (header := _HEADER.match(source.bytes_at(0, 256))) is None:
        return _read_text(source, options, count, width)
    # After the first word, text goes on in printable characters, and float32 values do not.
    values = source.bytes_at(header.end(), _LONGEST_WORD).partition(b" ")[2]
    if source.suffix == ".bin" and re.fullmatch(rb"[-+.\deE ]+\r?", values.partition(b"\n")[0]):
        binary = len(values.partition(b"\n")[0].split()) < min(width, 64)
    else:
        binary = source.suffix == ".bin" or bool(re.search(rb"[\0-\x08\x0e-\x1f]", values))
    if binary:
        return _read_binary(source, options, header.end(), count, width)
    return _read_text(source, options, count, width)


def _unlike_header(source: Source, count: int, width: int | None, held: str) -> Exception:
    each = "" if width is None else f" of {width:,} values"
    problem = f"it promises {count:,} words{each}, but the file holds {held}"
    return source.error(f"the file is cut short, or its header is wrong: {problem}")


def _errors(options: Options) -> str:
    """word2vec cuts long words by bytes, even within a character."""
    return "strict" if options.encoding else "backslashreplace"


def _read_text(source: Source, options: Options, count: int | None, width: int | None) -> Vectors:
    text, spool = Text(source, options, _errors(options)), options.spool()
    # Only ASCII spaces separate: words hold no-break spaces, and a few hold plain ones too.
    split = enumerate((line.encode().split() for line in text.lines()), 1)
    lines = ((number, tokens) for number, tokens in split if tokens)
    if count is not None:
        next(lines)
    words: list[str] = []
    values: list[float] = []
    ending_in_numbers = 0
    for number, tokens in lines:
        width = width or max(1, len(tokens) - 1)
        last = tokens[-width - 1] if len(tokens) > width + 1 else b""
        # Only a header's width can show that `route 66` is a key.
        numeric = bool(last) and _is_number(last)
        ending_in_numbers += numeric
        one_too_many = numeric and (
            count is None or _VALUE.fullmatch(last) or ending_in_numbers == count > 1
        )
        if len(tokens) <= width or one_too_many:
            raise source.error(
                f"rows of unequal length, or a file cut short: line {number:,} has "
                f"{len(tokens) - 1:,} values after its word, but {width:,} were expected"
            )
        words.append(b" ".join(tokens[:-width]).decode())
        try:
            values += map(float, tokens[-width:])
        except ValueError:
            token = next(token for token in tokens[-width:] if not _is_number(token))
            shown = token[:40].decode(errors="replace")
            raise source.error(f"line {number:,} holds {shown!r}, which is not a number") from None
        if len(words) - spool.count == block_rows(4 * width):
            spool.append(np.array(values).reshape(-1, width))
            values = []
            advance(source.file.tell(), source.size)
    spool.append(np.array(values).reshape(-1, width or 1))
    if count is not None and count != spool.count:
        raise _unlike_header(source, count, None, f"{spool.count:,}")
    return Vectors(spool.finish(), labels=tuple(words), notes=tuple(text.notes))


def _read_binary(source: Source, options: Options, start: int, count: int, width: int) -> Vectors:
    words: list[bytes] = []
    spool = options.spool()
    content = source.map(0, np.uint8, (source.size,)).data
    # The original tool ends each row with a newline; gensim does not.
    word = re.compile(rb"\n?([^ ]{0,%d}) " % _LONGEST_WORD)
    position = start

    def rows() -> Iterator[memoryview]:
        nonlocal position
        for row in range(count):
            found = word.match(content, position)
            if found is None or found.end() + 4 * width > source.size:
                raise _unlike_header(source, count, width, f"{row:,}")
            words.append(found[1])
            position = found.end() + 4 * width
            yield content[found.end() : position]

    stream = rows()
    while block := b"".join(islice(stream, block_rows(max(width, 64)))):
        spool.append(np.frombuffer(block, "<f4").reshape(-1, width))
        advance(spool.count, count)
    if source.bytes_at(position, 3) not in (b"", b"\n", b"\r\n"):
        raise source.error(
            f"the header promises {count:,} words of {width:,} values, but "
            f"{source.size - position:,} more bytes follow them"
        )
    encoding = options.encoding or encoding_of(word + b"\n" for word in words)
    try:
        labels = tuple(word.decode(encoding, _errors(options)) for word in words)
    except UnicodeDecodeError as error:
        raise source.error(f"the word {error.object!r} is not {encoding}") from error
    return Vectors(spool.finish(), labels=labels, notes=tuple(encoding_notes(encoding, options)))


def _is_number(token: bytes) -> bool:
    try:
        float(token)
    except ValueError:
        return False
    return True
