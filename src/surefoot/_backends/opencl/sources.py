"""Every program: its files, and the constants that it is built with."""

import functools
from enum import IntFlag
from typing import Any, NamedTuple

import numpy as np

from surefoot._backends.gpu_common import tree
from surefoot._backends.gpu_common.float32_tree import HEADS
from surefoot._backends.gpu_common.product import SIDE
from surefoot._backends.opencl.micro_kernels import MicroKernel, ScanShape
from surefoot._backends.opencl.programs import Program, defining, read_source
from surefoot._protocols import bounds
from surefoot._protocols.bounds import Precision
from surefoot._protocols.card_pruning import BLOCK_QUERIES
from surefoot._protocols.metrics import ZERO_VECTOR_KEY, Measure

TILE, GROUP, PIECE = 128, 32, 256
NARROWED_GROUPS = 64
"""In `kernels/narrow.cl`, where a workgroup also has so many queries."""
CHUNK_WORDS: dict[Precision, int] = {"int8": 16, "float32": 4}

_SELECT_THREADS, _QUERY_THREADS, _GATHER_THREADS, _PRODUCT_THREADS = 256, 32, 128, 256
# Most lists are far shorter than a piece, and small workgroups leave fewer threads idle.
_RANK_THREADS = 64
_TYPES = (
    *("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64"),
)
_LAYOUT = {
    "TILE": TILE,
    "GROUP": GROUP,
    **{f"{precision.upper()}_CHUNK_WORDS": words for precision, words in CHUNK_WORDS.items()},
    **{measure.name: measure for measure in Measure if not measure.on_bits},
}
_FORMULA = {
    **_LAYOUT,
    **{name.upper(): code for code, name in enumerate(_TYPES)},
    "ZERO_VECTOR_KEY": ZERO_VECTOR_KEY,
}


@functools.cache
def type_code(dtype: np.dtype[Any]) -> int:
    """The kernels read every real type as it is stored."""
    return _TYPES.index("uint8" if dtype.kind == "b" else dtype.name)


def chunks_of(precision: Precision, dims: int) -> int:
    return -(-dims // (CHUNK_WORDS[precision] * (4 if precision == "int8" else 1)))


def scanned_measure(measure: Measure) -> Measure:
    """The measures that scan by a product share their kernels."""
    return max(measure, Measure.PRODUCT)


class Extra(IntFlag):
    """What a scan and its selection are compiled to take besides: a `Filter`, and `TileLists`."""

    FILTERED = 1
    LISTED = 2


def _codes(precision: Precision, measure: Measure, dp4a: bool, extras: int) -> dict[str, float]:
    integer = precision == "int8"
    flags = {"INTEGER": integer, "DP4A": dp4a and integer}
    flags |= {name: bool(extras & extra) for name, extra in Extra.__members__.items()}
    return {**_LAYOUT, "MEASURE": measure, "LISTED_QUERIES": BLOCK_QUERIES, **flags}


def scan_constants(
    micro_kernel: MicroKernel,
    shape: ScanShape,
    precision: Precision,
    measure: Measure,
    dp4a: bool,
    extras: int = 0,
) -> dict[str, float]:
    return {
        **_codes(precision, measure, dp4a, extras),
        "LANES": micro_kernel.lanes,
        "BLOCK_QUERIES": micro_kernel.block_queries,
        "QUERY_BLOCKS": shape.query_blocks,
        "ROW_BLOCKS": shape.row_blocks,
        "TEAMS": shape.teams,
        "HELD_CHUNKS": shape.held_chunks,
    }


def scanning(
    micro_kernel: MicroKernel,
    shape: ScanShape,
    precision: Precision,
    measure: Measure,
    dp4a: bool,
    extras: int = 0,
) -> Program:
    constants = scan_constants(micro_kernel, shape, precision, measure, dp4a, extras)
    source = read_source("common", "codes") + micro_kernel.source + read_source("scan")
    return Program(defining(constants, source), {"scan": shape.teams * micro_kernel.lanes})


@functools.cache
def selecting(precision: Precision, measure: Measure, dp4a: bool, extras: int = 0) -> Program:
    constants = {**_codes(precision, measure, dp4a, extras), "THREADS": _SELECT_THREADS}
    source = f"#define HUGE_BOUND {bounds.HUGE.hex()}f\n" + read_source("common", "codes", "select")
    names = ["select_rows", "pack_filter", *["pack_labels"] * bool(extras & Extra.FILTERED)]
    return Program(defining(constants, source), dict.fromkeys(names, _SELECT_THREADS))


class Variant(NamedTuple):
    """Of the programs that apply the formula: see `kernels/formula.cl`."""

    any_type: bool
    cosine: bool

    @classmethod
    def of(cls, dtype: Any, measure: Measure) -> "Variant":
        return cls(dtype != np.float32, measure is Measure.CHORD)

    def constants(self) -> dict[str, float]:
        return {**_FORMULA, "ANY_TYPE": self.any_type, "COSINE": self.cosine}


@functools.cache
def packing(variant: Variant) -> Program:
    constants = {
        **variant.constants(),
        "MARGIN": bounds.MARGIN,
        "TINY": bounds.TINY,
        "FARTHEST": bounds.FARTHEST,
        "HUGE_BOUND": bounds.HUGE,
        "QUERY_THREADS": _QUERY_THREADS,
    }
    threads = {
        **dict.fromkeys(("compute_norms", "count_buckets", "fill_order"), TILE),
        "pack_rows": TILE // 2,
        "pack_queries": _QUERY_THREADS,
    }
    return Program(defining(constants, read_source("common", "formula", "pack", "order")), threads)


@functools.cache
def ranking(variant: Variant, sparse: bool = False) -> Program:
    constants = {**variant.constants(), "PIECE": PIECE, "THREADS": _RANK_THREADS, "SPARSE": sparse}
    source = defining(constants, read_source("common", "formula", *["sparse"] * sparse, "rank"))
    return Program(
        source, dict.fromkeys(("sort_pieces", "merge_pieces", "join_lists"), _RANK_THREADS)
    )


@functools.cache
def narrowing(variant: Variant, measure: Measure) -> Program:
    sizes = {"PIECE": PIECE, "GROUPS": NARROWED_GROUPS, "THREADS": NARROWED_GROUPS}
    constants = {**variant.constants(), **sizes, "MEASURE": measure}
    source = defining(constants, read_source("common", "formula", "narrow"))
    return Program(source, {"narrow_ranges": NARROWED_GROUPS})


@functools.cache
def walking(dims: int, measure: Measure, float64: bool) -> Program:
    """In float32, cosine is Euclidean distance between unit vectors, and zero vectors."""
    constants = {
        **tree.WALK_CONSTANTS,
        **_LAYOUT,
        "MEASURE": Measure.SQUARED if measure.biased and not float64 else measure,
        "DIMS": dims,
        "FLOAT64": float64,
        "HEADS": HEADS,
        "NO_ROWS": tree.NO_ROWS,
        "MIXED": tree.MIXED,
        "ZERO_VECTOR_KEY": int(ZERO_VECTOR_KEY),
    }
    return Program(defining(constants, read_source("common", "tree")), {"walk": tree.WALK_THREADS})


@functools.cache
def gathering() -> Program:
    source = defining({"THREADS": _GATHER_THREADS}, read_source("common", "gather"))
    return Program(source, {"gather_rows": _GATHER_THREADS})


@functools.cache
def multiplying(float64: bool, a_along_inner: bool, b_along_inner: bool) -> Program:
    constants = {
        "FLOAT64": float64,
        "SIDE": SIDE,
        "A_ALONG_INNER": a_along_inner,
        "B_ALONG_INNER": b_along_inner,
    }
    return Program(
        defining(constants, read_source("common", "product")), {"multiply": _PRODUCT_THREADS}
    )


def eight_lanes() -> Program:
    """Of Intel's cards with matrix units, it builds only for those whose units are 8 lanes wide."""
    return Program(read_source("eight_lanes"), {"fill": 8})
