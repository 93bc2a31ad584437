import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from surefoot._errors import BadValueError
from surefoot.formats import read

words = st.text(st.characters(codec="utf-8", min_codepoint=33), min_size=1, max_size=8)


def read_bytes(folder, name, content, **options):
    (folder / name).write_bytes(content)
    return read(folder / name, **options)


@pytest.mark.parametrize("form", ["text", "binary", "binary with line ends"])
@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(labels=st.lists(words, min_size=1, max_size=6), seed=st.integers(0, 1000))
def test_any_word_comes_back(tmp_path_factory, form, labels, seed):
    rows = np.random.default_rng(seed).normal(size=(len(labels), 3)).astype(np.float32)
    content = b"%d 3\n" % len(labels)
    for label, row in zip(labels, rows, strict=True):
        values = " ".join(map(repr, row.tolist())).encode() if form == "text" else row.tobytes()
        content += b"%b %b%b" % (label.encode(), values, b"" if form == "binary" else b"\n")
    vectors = read_bytes(tmp_path_factory.getbasetemp(), "words.bin", content)
    assert list(vectors.labels) == labels
    assert_array_equal(vectors.rows, rows)


@pytest.mark.parametrize("header", [b"", b"6 2\n", b"\xef\xbb\xbf6 2\r\n"])
def test_awkward_words(tmp_path, header):
    body = ', 1 2\n" 3 4 \r\n007 5 6\n\n. . . 7 8\na\xa0b 9 10\nthe 11 12'.encode()
    vectors = read_bytes(tmp_path, "vectors.txt", header + body)
    assert vectors.labels == (",", '"', "007", ". . .", "a\xa0b", "the")
    assert_array_equal(vectors.rows, np.arange(1, 13).reshape(6, 2))


@pytest.mark.parametrize("name", ["a.vec", "a.txt"])
def test_the_header_shows_that_a_key_ends_in_a_number(tmp_path, name):
    vectors = read_bytes(tmp_path, name, b"3 2\nroute 66 1 2\nweb 2.0 3 4\nthe 5 6\n")
    assert vectors.labels == ("route 66", "web 2.0", "the")
    assert vectors.rows.tolist() == [[1, 2], [3, 4], [5, 6]]


def test_words_in_another_encoding(tmp_path):
    content = "мир 1 2\nлюди 3 4\n".encode("cp1251")
    assert "not UTF-8" in read_bytes(tmp_path, "a.vec", content).notes[0]
    assert read_bytes(tmp_path, "a.vec", content, encoding="cp1251").labels == ("мир", "люди")


@pytest.mark.parametrize("name", ["a.vec", "a.txt"])
@pytest.mark.parametrize("header", ["", "2 2\n"])
@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-16", "\r\n"), ("utf-32", "\n"), ("utf-8", "\r")]
)
def test_wide_encodings_and_other_line_ends(tmp_path, name, header, encoding, ending):
    content = f"{header}мир 1 2\nö 3 4\n".replace("\n", ending).encode(encoding)
    vectors = read_bytes(tmp_path, name, content)
    assert vectors.labels == ("мир", "ö") and vectors.rows.tolist() == [[1, 2], [3, 4]]


def test_skipping_keeps_words_with_their_rows(tmp_path):
    vectors = read_bytes(tmp_path, "a.vec", b"a 1 2\nb nan 4\nc 5 6\n", skip_incomplete=True)
    assert vectors.labels == ("a", "c") and vectors.rows.tolist() == [[1, 2], [5, 6]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"a 1 2 3\nb 4 5\nc 6 7 8\n", "line 2 has 2 values after its word, but 3"),
        ("a.txt", b"a 1 2\nb 3 4 5\n", "line 2 has 3 values after its word, but 2"),
        ("a.vec", b"2 2\na 1 2 3\nb 4 5 6\n", "line 3 has 3 values after its word, but 2"),
        ("a.vec", b"2 2\na 1 2\nb 0.125 5 6\n", "line 3 has 3 values after its word, but 2"),
        ("a.txt", b"a 1 2\nb 3 4x\n", "line 2 holds '4x'"),
        ("a.vec", b"3 2\nalpha 1 2\nbeta 3 4\n", "promises 3 words, but the file holds 2"),
        ("a.vec", b"1 2\nalpha 1 2\nbeta 3 4\n", "promises 1 words, but the file holds 2"),
        ("a.vec", b"999999999999 300\na 1\n", "promises 999,999,999,999 words"),
        ("a.bin", b"1 1\na \0\0\0\0b \0\0\0\0", "6 more bytes follow"),
    ],
)
def test_refusals(tmp_path, name, content, message):
    with pytest.raises(BadValueError, match=message):
        read_bytes(tmp_path, name, content)
