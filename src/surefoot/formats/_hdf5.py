"""HDF5, above all in the layout of ann-benchmarks: train, test, neighbors and distances."""

import errno
from math import prod
from typing import Any

from numpy.typing import NDArray

from surefoot._errors import BadValueError
from surefoot._protocols.metrics import METRICS
from surefoot._util.progress import advance
from surefoot.formats._optional import require
from surefoot.formats._options import Options
from surefoot.formats._source import Source
from surefoot.formats._spool import block_rows
from surefoot.formats._values import as_text
from surefoot.formats._vectors import Vectors

MAGIC = b"\x89HDF\r\n\x1a\n"

# ann-benchmarks' names for surefoot's metrics, where they differ.
METRIC_NAMES = {"cosine": "angular", "inner_product": "dot"}
_METRICS = {
    **{name: name for name in METRICS},
    **{theirs: ours for ours, theirs in METRIC_NAMES.items()},
    "ip": "inner_product",
    "l2": "euclidean",
    "normalized": "cosine",  # VIBE's name, for rows of unit length.
}


def read_hdf5(source: Source, options: Options) -> Vectors:
    h5py = require("h5py", "HDF5")
    datasets = {}

    def collect(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape and item.dtype.kind in "biuf":
            datasets[name] = item

    try:
        with h5py.File(source.file, "r") as file:
            file.visititems(collect)
            shapes = {key: it.shape for key, it in datasets.items()}
            _refuse_sparse(source, options, shapes)
            name = options.choose_array(source, shapes)
            rows = _rows(source, options, name, datasets[name])
            labels = _anndata_names(source, file, name, len(rows))
            distance = file.attrs.get("distance")
    # h5py has no one exception for damage.
    except (OSError, KeyError, RuntimeError, OverflowError, TypeError, ValueError) as error:
        if isinstance(error, BadValueError) or getattr(error, "errno", None) == errno.ENOSPC:
            raise
        raise source.error(f"the HDF5 file is cut short or damaged ({error})") from error
    notes = [f"using array {name}"]
    if isinstance(distance, bytes):
        distance = distance.decode(errors="replace")
    metric = _METRICS.get(str(distance).lower())
    if distance is not None and metric is None:
        lacking = f"the file is meant for the {distance} distance, which surefoot does not have"
        if options.needs_metric:
            raise source.error(f"{lacking}. To use another, name it with {options.spell('metric')}")
        notes.append(lacking)
    return Vectors(rows, labels=labels, metric=metric, notes=tuple(notes))


def _refuse_sparse(source: Source, options: Options, shapes: dict[str, tuple[int, ...]]) -> None:
    """AnnData keeps a sparse matrix as a group of arrays. Only an embedding can stand for it."""
    name, matrices = options.array or "X", [key for key, it in shapes.items() if len(it) == 2]
    embeddings = [key for key in matrices if key.startswith("obsm/")]
    if f"{name}/indptr" in shapes and (options.array or not embeddings):
        remedy = (
            f"Choose an embedding, as in {options.spell_array(source, embeddings[0])}"
            if embeddings
            else "Save it dense, or add an embedding such as scanpy's PCA"
        )
        raise source.error(f"{name} is a sparse matrix, which is not read. {remedy}")


def _anndata_names(source: Source, file: Any, array: str, count: int) -> tuple[str, ...] | None:
    """The cells' names in an .h5ad file, or the genes' for an array that has a row for each."""
    group = array.removeprefix("raw/").partition("/")[0]
    axis = {"X": "obs", "layers": "obs", "obsm": "obs", "obsp": "obs", "varm": "var"}.get(group)
    table = file.get("raw/var" if array.startswith("raw/varm") else axis) if axis else None
    if table is None or "_index" not in table.attrs:
        return None
    index = table[as_text(table.attrs["_index"])]
    if not hasattr(index, "dtype"):  # A group: text that may be null, or categories.
        coded = "codes" in index
        index = index["categories"][()][index["codes"][()]] if coded else index["values"]
    if len(index) != count:
        raise source.error(f"array {array} has {count:,} rows, but there are {len(index):,} names")
    return tuple(map(as_text, index[()].tolist()))


def _rows(source: Source, options: Options, name: str, dataset: Any) -> NDArray[Any]:
    shape, chunks = dataset.shape, dataset.chunks
    if not dataset.size:
        return source.map(0, dataset.dtype, shape)
    # HDF5 reads whatever was never written as zeros.
    if chunks:
        needed = prod(-(-side // chunk) for side, chunk in zip(shape, chunks, strict=True))
        written = dataset.id.get_num_chunks() >= needed
    else:
        written = dataset.is_virtual or dataset.id.get_storage_size() > 0
    if not written:
        raise source.error(
            f"array {name} promises shape {shape}, but the file does not hold all of its values"
        )
    offset = dataset.id.get_offset()
    # HDF5 has number types that NumPy lacks, such as 12-bit integers, which only it can convert.
    as_numpy = require("h5py", "HDF5").h5t.py_create(dataset.dtype, logical=True)
    if offset is not None and dataset.id.get_type() == as_numpy:
        return source.map(offset, dataset.dtype, shape)
    # Whole chunks at a time, so that none is decompressed twice.
    height = chunks[0] if chunks else 1
    step = max(1, block_rows(prod(shape[1:])) // height) * height
    spool = options.spool()
    for start in range(0, shape[0], step):
        spool.append(dataset[start : start + step])
        advance(spool.count, shape[0])
    return spool.finish()


def has_array(source: Source, name: str) -> bool:
    """Whether the file is HDF5 and has an array of this name."""
    if source.bytes_at(0, len(MAGIC)) != MAGIC:
        return False
    with require("h5py", "HDF5").File(source.file, "r") as file:
        return name in file
