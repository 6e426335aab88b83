"""Lists a folder of Parquet files for an external table. Its `key=value` folders are columns.

`state` and `listing` implement `Format` in listing.py. The state is a hash of the files' paths,
sizes and times. A file counts as Parquet unless its ending names another format.
"""

from __future__ import annotations

import hashlib
import os

from skipstone.interop import paths
from skipstone.interop.external.listing import Listing, SourceFile
from skipstone.store.backend.external_files import ExternalFiles, FileInfo, is_remote


def state(external_files: ExternalFiles, location: str) -> str:
    return hashlib.sha256(ascii(list(_files(external_files, location, False))).encode()).hexdigest()


def listing(external_files: ExternalFiles, location: str, state: str) -> Listing:
    files = [SourceFile(*each) for each in _files(external_files, location, True).items()]
    root = paths.root_of(location)
    return Listing(files, folders=[root] if root and root != location else [])


def _files(
    external_files: ExternalFiles, location: str, is_thorough: bool
) -> dict[FileInfo, paths.Partition]:
    found = paths.files_at(external_files, location, is_thorough)
    if not found and not is_remote(location):
        os.stat(paths.root_of(location))  # a disk that is not mounted is not an empty table
    return {
        f: keys for f, keys in found.items() if paths.format_by_ending(f.path) in ("parquet", None)
    }
