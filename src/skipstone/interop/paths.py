"""Which files a path, a pattern or a folder names, and the key=value folders that they lie in."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import PurePath
from urllib.parse import unquote

from skipstone.errors import NotSupportedError, OperationalError
from skipstone.store.local import is_pipe

STANDARD_INPUT = "-"
Partition = dict[str, str | None]

_ENDING = re.compile(r"\.(csv|tsv|txt|json|jsonl|ndjson|parquet|parq|pq)(\.\w{2,4})?$", re.I)
_FORMATS = {"txt": "csv", "ndjson": "jsonl", "parq": "parquet", "pq": "parquet"}
_COMPRESSED = (None, ".gz", ".zst", ".bz2", ".lz4", ".xz", ".zip")
_DELTA_LOG = "_delta_log"
_NULLS = ("__HIVE_DEFAULT_PARTITION__", "NULL")


def is_file(name: str) -> bool:
    """Whether a name in FROM, which names no table, is for the loader."""
    return "://" not in name and (format_by_ending(name) is not None or "/" in name)


def format_by_ending(path: str) -> str | None:
    match = _ENDING.search(path.lower())
    return _FORMATS.get(match[1], match[1]) if match and match[2] in _COMPRESSED else None


def exists(pattern: str) -> bool:
    path = os.path.expanduser(pattern)
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))


def expand(pattern: str) -> dict[str, Partition]:
    """A file that is named by itself has no partition, wherever it lies."""
    path = os.path.expanduser(pattern)
    if pattern == STANDARD_INPUT or os.path.isfile(path) or is_pipe(path):
        return {path: {}}
    if os.path.isdir(path):
        if kind := table_format(path):
            raise NotSupportedError(
                f'"{pattern}" is a table of {kind.capitalize()}, and not all its files are rows '
                f"of it. Use CREATE EXTERNAL TABLE, and load from that."
            )
        files = [entry.path for entry in data_files(path)]
    else:
        files = sorted(filter(os.path.isfile, glob.glob(path, recursive=True)))
    if not files:
        raise OperationalError(f'No file matches "{pattern}".')
    root = root_of(path)
    return {file: partition_of(file, root) for file in files}


def root_of(pattern: str) -> PurePath:
    """The folder in which all its matches lie."""
    if os.path.exists(pattern):
        return PurePath(pattern)
    return PurePath(*takewhile(lambda part: not glob.has_magic(part), PurePath(pattern).parts))


def data_files(folder: str) -> Iterator[os.DirEntry[str]]:
    """At any depth and by name, but not what Hadoop hides, nor notes such as a README.md."""
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError as error:
        raise OperationalError(f'Cannot list "{folder}": {error.strerror}.') from None
    for entry in entries:
        name = entry.name
        if entry.is_dir():
            if name == _DELTA_LOG:
                raise NotSupportedError(
                    f'"{folder}" is a Delta table, and not all its files are rows of it. '
                    "CREATE EXTERNAL TABLE with FORMAT delta reads it."
                )
            if name[0] not in "._" or "=" in name:
                yield from data_files(entry.path)
        elif name[0] not in "._" and (format_by_ending(name) or _may_be_a_part(name)):
            yield entry


def table_format(folder: str) -> str | None:
    if os.path.isdir(os.path.join(folder, _DELTA_LOG)):
        return "delta"
    metadata = os.path.join(glob.escape(folder), "metadata", "*.metadata.json*")
    return "iceberg" if any(glob.iglob(metadata)) else None


def partition_of(path: str, root: PurePath) -> Partition:
    """From the folders below the root, and those of the form key=value in which the root ends."""
    first = len(root.parts) - sum(1 for _ in takewhile(lambda p: "=" in p, reversed(root.parts)))
    pairs = (part.partition("=") for part in PurePath(path).parts[first:-1])
    return {
        unquote(key): None if value in _NULLS else unquote(value)
        for key, is_pair, value in pairs
        if key and is_pair
    }


def _may_be_a_part(name: str) -> bool:
    """Hive and Spark write files such as 000000_0 and part-00000.gz."""
    stem, ending = os.path.splitext(name)
    return (ending or None) in _COMPRESSED and any(map(str.isdigit, stem))
