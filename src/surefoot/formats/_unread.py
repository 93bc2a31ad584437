"""Well-known formats that are not read, so that a message can name them."""

import re

from surefoot.formats._source import Source
from surefoot.formats._text import ascii_head

_PICKLE = (
    "this is a Python pickle, which is never loaded because loading can run code. Save the "
    "array with numpy.save instead"
)
_COMPRESSED = (
    "this is compressed; unpack it first. Only names that end in .gz, .bz2 or .xz are unpacked"
)


def _export(name: str) -> str:
    return f"this is {name}, which is not read; save its vectors as .npy, Parquet or CSV"


_BY_BYTES = {
    rb"\x80[\x02-\x05]": _PICKLE,
    rb"\xba\x16\x4f\x2f": "this is a whole fastText model; use the .vec file that goes with it",
    rb"\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ\x00|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18": _COMPRESSED,
    rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar[\x00 ]": "this is an archive; unpack it first",
    rb"version https://git-lfs": "this is a Git LFS pointer; fetch the file with `git lfs pull`",
    rb"MATLAB \d\.\d MAT-file": _export("a MATLAB file"),
    rb"SQLite format 3\x00": _export("an SQLite database"),
    rb".{8}DUCK.\x00": _export("a DuckDB database"),
    rb"ORC[\x00-\x1f]": _export("an ORC file"),
    rb"Obj\x01": _export("an Avro file"),
    rb"FEA1\x00": _export("a Feather file of version 1"),
    rb"CDF[\x01\x02\x05]": _export("a classic NetCDF file"),
    rb"GGUF[\x01-\x08]\x00": _export("a GGUF model"),
    rb"RDX\d\n|X\n\x00\x00\x00": _export("an R data file"),
    rb"<stata_dta>": _export("a Stata file"),
    rb"\$FL[23]@": _export("an SPSS file"),
    rb"SIMPLE  = ": _export("a FITS file"),
    rb"ply\r?\nformat ": _export("a PLY point cloud"),
    rb"# \.PCD v": _export("a PCD point cloud"),
    rb"LASF.{20}\x01": _export("a LAS point cloud"),
    rb"\x00\x00\x27\x0a\x00\x00\x00\x00": _export("a shapefile"),
    rb"%PDF-": "this is a PDF document, not a file of vectors",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\x00|MM\x00\*": "this is an image, not a file of vectors",
}
_BY_TEXT = {
    rb"(?i:<!doctype|<html)": "this is a web page, perhaps from a failed download",
    rb"<\?xml ": _export("XML"),
    rb"%%MatrixMarket": _export("a Matrix Market file"),
    rb"(?:%[^\n]*+\s++)*+(?i:@relation)\s++\S[^\n]*+\s++[%@]": _export("an ARFF file"),
    rb"(?:#[^\n]*+\s++)*+[-+\d.,]++(?: ++qid:\d++)?(?: ++\d++:[-+.\de]++){2}": _export(
        "LIBSVM's sparse text"
    ),
}
_BY_SUFFIX = {
    (".pkl", ".pickle", ".joblib"): _PICKLE,
    (".arff",): _export("an ARFF file"),
    (".svm", ".libsvm", ".svmlight"): _export("LIBSVM's sparse text"),
    (".onnx",): _export("an ONNX model"),
    (".tfrecord", ".tfrecords"): _export("a TFRecord file"),
    (".lance",): _export("a Lance file"),
    (".ann", ".annoy"): _export("an Annoy index"),
    (".usearch",): _export("a USearch index"),
    (".sas7bdat", ".xpt"): _export("a SAS file"),
    (".dta",): _export("a Stata file"),
    (".dbf",): _export("a dBase table"),
    (".yaml", ".yml"): _export("YAML"),
    (".csr",): _export("a sparse matrix of big-ann-benchmarks"),
}
# A header's comments can run long.
_HEAD_BYTES = 1 << 16


def named_by_content(source: Source) -> str | None:
    """What to say of the file, if it begins as one of these formats does."""
    heads = source.bytes_at(0, 512), ascii_head(source, _HEAD_BYTES).lstrip()
    for head, patterns in zip(heads, (_BY_BYTES, _BY_TEXT), strict=True):
        for pattern, problem in patterns.items():
            if re.match(pattern, head, re.DOTALL):
                return problem
    return None


def named_by_suffix(source: Source) -> str | None:
    """For a file that is not text, or is in a format that would pass for a table."""
    return next((text for names, text in _BY_SUFFIX.items() if source.suffix in names), None)
