"""Finds the shards that a folder or a glob pattern names, in the order of their rows."""

import errno
import glob
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from urllib.parse import unquote

from surefoot._errors import BadValueError
from surefoot._util.files import Path, path_name
from surefoot.formats._source import Source, open_source, suffix_of

# What people and tools keep beside the shards.
_DOCUMENT = re.compile(
    r"(?i:(readme|licen[cs]e|notice)(\.(rst|html?|pdf))?|desktop\.ini|thumbs\.db)|~\$.*"
    r"|.*\.(md|crc|log|ya?ml|lock)|(dataset_infos?|.*\.index)\.json"
)
# These are shards where others have their suffix.
_MAYBE_DOCUMENT = re.compile(
    r"(?i:(readme|licen[cs]e|notice)\.txt)|(state|config|manifest|metadata|schema)\.json"
)
_NUMBERED = re.compile(r"(.*?)(\d+)-of-(\d+)(.*)")
# Folders whose files are not simply the parts of one table, by an entry that gives them away.
_STORES = {
    ("_delta_log",): "a Delta Lake table",
    (".hoodie",): "a Hudi table",
    ("_versions",): "a Lance dataset",
    (".zarray", ".zgroup", "zarr.json"): "a Zarr store",
}


class Shards(Source):
    """Several files that make one table. As a source it is the first, which gives the format."""

    def __init__(self, name: str, paths: list[str], first: Source) -> None:
        super().__init__(name, first.suffix, first.file)
        self.paths = paths


@contextmanager
def open_input(path: Path) -> Iterator[Source]:
    """Open a file, or the `Shards` of a folder or a pattern."""
    name = path_name(path)
    paths = shard_paths(name)
    with open_source(name if paths is None else paths[0]) as source:
        yield source if paths is None else Shards(name, paths, source)


def is_pattern(name: str) -> bool:
    return glob.escape(name) != name and not os.path.lexists(name)


def shard_paths(name: str) -> list[str] | None:
    """None if `name` is neither a folder nor a pattern."""
    if os.path.isdir(name):
        paths = _shards_among(_in_folder(name))
        _check_one_format(name, paths)
        _check_none_missing(name, paths)
    elif is_pattern(name):
        if not (matches := matches_of(name)):
            raise FileNotFoundError(errno.ENOENT, "No such file, and none matches it", name)
        # `**` matches the folders as well as the files in them.
        whole = "**" not in os.path.basename(name)
        found = (_in_folder(it) if whole and os.path.isdir(it) else [it] for it in matches)
        paths = _shards_among(path for group in found for path in group if _is_match(name, path))
    else:
        return None
    if not paths:
        raise BadValueError(f"{name}: there is no data file in this directory or among its matches")
    return paths


def matches_of(pattern: str) -> list[str]:
    """Brackets in the name of a folder that exists are no wildcard."""
    folder = os.path.dirname(pattern)
    while not os.path.isdir(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    return glob.glob(glob.escape(folder) + pattern[len(folder) :], recursive=True)


def _shards_among(found: Iterable[str]) -> list[str]:
    paths = _ordered(found)
    sure = {suffix_of(it) for it in paths if not _MAYBE_DOCUMENT.fullmatch(os.path.basename(it))}
    listed = set(paths)
    for path in paths:
        unpacked, suffix = os.path.splitext(path)
        if unpacked in listed and suffix_of(path) != suffix.lower():
            raise BadValueError(
                f"{path} seems to be a packed copy of {unpacked}, whose rows would come twice. "
                "Remove one, or name the shards with a pattern in quotes"
            )
    return [path for path in paths if suffix_of(path) in sure or not sure]


def _is_match(pattern: str, path: str) -> bool:
    """A wildcard leads into no hidden folder, such as Spark's _temporary."""
    hidden = any(_is_hidden(part) and part not in pattern for part in PurePath(path).parent.parts)
    return not hidden and not os.path.isdir(path) and _is_shard(path)


def _is_hidden(name: str) -> bool:
    """As Hadoop, Spark and Arrow have it."""
    return name.startswith((".", "_")) and "=" not in name


def _is_shard(path: str) -> bool:
    folder, name = os.path.split(path)
    if _is_hidden(name) or _DOCUMENT.fullmatch(name):
        return False
    # Spark writes no bytes for a part of text with no rows. Elsewhere that is a failed copy.
    text = suffix_of(name) in ("", ".csv", ".json", ".txt")
    finished = text and os.path.exists(os.path.join(folder, "_SUCCESS"))
    return not (finished and not os.path.getsize(path))


def _in_folder(folder: str) -> Iterator[str]:
    names = os.listdir(folder)
    for markers, store in _STORES.items():
        if set(markers).intersection(names):
            raise BadValueError(
                f"{folder}: this is {store}, which is not read; export it as Parquet or .npy"
            )
    if "metadata" in names and glob.glob("metadata/*.metadata.json", root_dir=folder):
        raise BadValueError(f"{folder}: this is an Iceberg table; export it as Parquet")
    if {"state.json", "dataset_info.json"} <= set(names):
        yield from _saved_dataset(folder)
        return
    paths = [os.path.join(folder, name) for name in names if not _is_hidden(name)]
    inner = sorted(filter(os.path.isdir, paths))
    if "dataset_dict.json" in names:
        if len(inner) > 1:
            raise BadValueError(
                f"{folder}: the dataset has several splits; choose one of {', '.join(inner)}"
            )
        paths = inner
    yield from (path for path in paths if not os.path.isdir(path) and _is_shard(path))
    for path in inner:
        yield from _in_folder(path)


def _saved_dataset(folder: str) -> list[str]:
    """Hugging Face's `save_to_disk` lists its shards, and later keeps caches beside them."""
    state = os.path.join(folder, "state.json")
    with open(state, "rb") as file:
        try:
            return [os.path.join(folder, it["filename"]) for it in json.load(file)["_data_files"]]
        except (ValueError, KeyError, TypeError) as error:
            raise BadValueError(f"{state}: the list of shards is damaged ({error!r})") from error


def _ordered(paths: Iterable[str]) -> list[str]:
    """In natural order, in which part-2 comes before part-10."""

    def key(path: str) -> tuple[list[list[str | int]], str]:
        pieces = (re.split(r"([0-9]+)", part) for part in os.path.normpath(path).split(os.sep))
        return [[int(it) if at % 2 else it for at, it in enumerate(p)] for p in pieces], path

    return sorted(set(paths), key=key)


def _check_one_format(folder: str, paths: list[str]) -> None:
    suffixes = Counter(re.sub(r"\d+$", "", suffix_of(path)) for path in paths)
    if len(suffixes) > 1:
        usual = suffixes.most_common(1)[0][0]
        examples = {suffix_of(path): os.path.basename(path) for path in reversed(paths)}
        raise BadValueError(
            f"{folder}: the directory holds files of several kinds, such as "
            f"{' and '.join(list(examples.values())[:2])}. Name the shards with a pattern in "
            f"quotes, such as '{os.path.join(folder, '**', f'*{usual}')}'"
        )


def _check_none_missing(folder: str, paths: list[str]) -> None:
    """Names such as train-00003-of-00005 say how many shards there are."""
    found = filter(None, (_NUMBERED.fullmatch(path) for path in paths))
    for (start, total), count in Counter((it[1], it[3]) for it in found).items():
        if count < int(total):
            raise BadValueError(
                f"{folder}: shards are missing: only {count:,} of {int(total):,} are there. To "
                f"read just those, give the pattern '{start}*-of-{total}*'"
            )


def partition_of(path: str) -> dict[str, str]:
    """The values in a Hive path such as year=2024/lang=en/part-0.parquet."""
    parts = (part.partition("=") for part in os.path.normpath(path).split(os.sep)[:-1])
    values = {unquote(key): unquote(value) for key, equals, value in parts if key and equals}
    return {key: "" if it == "__HIVE_DEFAULT_PARTITION__" else it for key, it in values.items()}
