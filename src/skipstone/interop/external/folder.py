"""Parquet files in a folder, with key=value folders as columns."""

from __future__ import annotations

import glob
import hashlib
import os

from skipstone.interop import paths
from skipstone.interop.external.listing import Listing, SourceFile


def state(location: str) -> str:
    found = [(path, stat.st_size, stat.st_mtime_ns) for path, stat in _files(location).items()]
    return hashlib.sha256(ascii(found).encode()).hexdigest()


def listing(location: str, state: str) -> Listing:
    root, is_one = paths.root_of(location), os.path.isfile(location)
    return Listing([
        SourceFile(path, stat, {} if is_one else paths.partition_of(path, root))
        for path, stat in _files(location).items()
    ])  # fmt: skip


def _files(location: str) -> dict[str, os.stat_result]:
    """One of no bytes is a marker, or has only just been opened."""
    if os.path.isfile(location):
        found = [location]
    elif os.path.isdir(location) or not glob.has_magic(location):
        names = (entry.path for entry in paths.data_files(location))
        found = [path for path in names if paths.format_by_ending(path) in ("parquet", None)]
    else:
        os.stat(paths.root_of(location))  # a disk that is not mounted is not an empty table
        found = sorted(filter(os.path.isfile, glob.glob(location, recursive=True)))
    stats = ((path, os.stat(path)) for path in found)
    return {path: stat for path, stat in stats if stat.st_size}
