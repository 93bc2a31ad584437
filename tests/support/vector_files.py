"""Encodes a matrix in each format, with none of surefoot's own code."""

import io
import json
import struct
from functools import partial

import numpy as np
import pytest


def _captured(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def npy_header(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    return _captured(lambda file: np.lib.format.write_array_header_1_0(file, header))


def _vecs(rows):
    return b"".join(struct.pack("<i", len(row)) + row.tobytes() for row in rows)


def _bin(rows):
    return struct.pack("<II", *rows.shape) + rows.tobytes()


def _faiss(rows):
    count, width = rows.shape
    header = struct.pack("<4siqqq?iQ", b"IxF2", width, count, 1 << 20, 1 << 20, True, 1, rows.size)
    return header + rows.tobytes()


def _hdf5(rows, **storage):
    def write(buffer):
        with pytest.importorskip("h5py").File(buffer, "w") as file:
            file.create_dataset("train", data=rows, **storage)

    return _captured(write)


def _arrow(rows, module, function):
    table = pytest.importorskip("pyarrow").table({"vector": list(rows)})
    return _captured(partial(getattr(pytest.importorskip(module), function), table))


def _glove(rows):
    lines = (" ".join([f"w{at}", *map(repr, row.tolist())]) for at, row in enumerate(rows))
    return "".join(f"{line}\n" for line in lines).encode()


def _word2vec(rows):
    body = b"".join(b"w%d %b" % (at, row.tobytes()) for at, row in enumerate(rows))
    return b"%d %d\n%b" % (*rows.shape, body)


def _json_lines(rows):
    return "".join(f"{json.dumps({'vector': row})}\n" for row in rows.tolist()).encode()


def _safetensors(rows):
    return pytest.importorskip("safetensors.numpy").save({"vectors": rows})


def workbook(**sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return _captured(book.save)


# File name: (the dtype that it holds, matrix -> bytes).
ENCODERS = {
    "a.npy": ("f4", lambda rows: _captured(lambda file: np.save(file, rows))),
    "stored.npz": ("f8", lambda rows: _captured(lambda file: np.savez(file, rows))),
    "deflated.npz": ("f4", lambda rows: _captured(lambda file: np.savez_compressed(file, rows))),
    "a.fvecs": ("f4", _vecs),
    "a.bvecs": ("u1", _vecs),
    "a.ivecs": ("i4", _vecs),
    "a.fbin": ("f4", _bin),
    "a.f16bin": ("f2", _bin),
    "a.u8bin": ("u1", _bin),
    "a.i8bin": ("i1", _bin),
    "a.ibin": ("i4", _bin),
    "a.faiss": ("f4", _faiss),
    "plain.hdf5": ("f4", _hdf5),
    "gzip.hdf5": ("f4", partial(_hdf5, compression="gzip")),
    "a.parquet": ("f4", partial(_arrow, module="pyarrow.parquet", function="write_table")),
    "a.arrow": ("f8", partial(_arrow, module="pyarrow.feather", function="write_feather")),
    "glove.txt": ("f8", _glove),
    "a.vec": ("f8", lambda rows: b"%d %d\n%b" % (*rows.shape, _glove(rows))),
    "a.bin": ("f4", _word2vec),
    "a.jsonl": ("f8", _json_lines),
    "a.safetensors": ("f4", _safetensors),
}
