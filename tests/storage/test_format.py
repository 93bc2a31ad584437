"""The bytes of the index file, against docs/index-file.md."""

import pickle
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

import surefoot as sf
from surefoot._index.file import parse_index, read_index

# Written once, by the first release. Every later one must load it: never regenerate it.
VERSION_1 = Path(__file__).with_name("version-1.sfi")
ROWS = np.float32([[0, 0], [3, 4], [6, 8]])


def edited(offset, layout, value):
    """The version-1 file with one field changed, and both checksums made right again."""
    data = bytearray(VERSION_1.read_bytes())
    struct.pack_into(layout, data, offset, value)
    struct.pack_into("<I", data, 124, zlib.crc32(data[:124]))
    struct.pack_into("<I", data, len(data) - 4, zlib.crc32(data[128:-4]))
    return bytes(data)


def test_the_version_1_file_loads():
    index = sf.Index.load(VERSION_1)
    distances, ids = index.search([[0, 0]], 3)
    assert (distances.tolist(), ids.tolist()) == ([[0, 5, 10]], [[7, 2, 40]])
    assert index.add([[1, 1]]).tolist() == [42]
    assert read_index(VERSION_1).labels == ("origin", "", "größer")


def test_the_same_index_gives_the_same_bytes(tmp_path):
    index = sf.Index(np.vstack([ROWS, ROWS[:1]]), ids=[7, 2, 40, 41])
    index.remove([41])
    index.save(tmp_path / "again.sfi", ["origin", "", "größer"])
    assert (tmp_path / "again.sfi").read_bytes() == VERSION_1.read_bytes()


def test_the_reader_in_the_docs():
    page = Path(__file__).parents[2] / "docs" / "index-file.md"
    names = {"path": VERSION_1}
    exec(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[-1], names)
    np.testing.assert_array_equal(names["rows"], ROWS)
    assert names["ids"].tolist() == [7, 2, 40]


def test_every_cut_is_refused():
    data = VERSION_1.read_bytes()
    for length in range(1, len(data)):
        with pytest.raises(sf.SurefootError, match=r"^cut\.sfi: the file is cut short"):
            parse_index(data[:length], "cut.sfi")


def test_every_flipped_bit_is_refused():
    data = VERSION_1.read_bytes()
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        with pytest.raises(sf.SurefootError, match="not a saved" if bit < 64 else "checksum"):
            parse_index(bytes(flipped), "flipped.sfi")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        (pickle.dumps(ROWS), "not a saved surefoot index"),
        (VERSION_1.read_bytes() + b"\n", "1 bytes follow the end"),
        (edited(8, "<I", 3), "format version 3.*upgrade surefoot"),
        (edited(12, "<I", 3), "flags 0x3; upgrade surefoot"),
        (edited(16, "16s", b"canberra"), "metric 'canberra'"),
        (edited(16, "16s", b"hamming"), "metric 'hamming', its element type 'f4'"),
        (edited(32, "8s", b"bit"), "element type 'bit'"),
        (edited(32, "8s", b"O"), "element type 'O'"),
        (edited(40, "<Q", 2**63), "cut short"),
        (edited(48, "<Q", 0), "0 dimensions"),
        (edited(56, "<Q", 40), "ids outside 0 to 39"),
        (edited(128, "<f", np.nan), "row 0 of data holds NaN"),
        (edited(192, "<q", -1), "ids outside"),
        (edited(192, "<q", 2), "an id twice"),
        (edited(256, "<q", 99), "labels overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_its_fault(tmp_path, content, message):
    (tmp_path / "bad.sfi").write_bytes(content)
    with pytest.raises(sf.SurefootError, match=message) as caught:
        sf.Index.load(tmp_path / "bad.sfi")
    assert isinstance(caught.value, ValueError)
