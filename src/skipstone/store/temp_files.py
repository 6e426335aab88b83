"""Temporary files that both Python and DuckDB can open."""

from __future__ import annotations

import io
import shutil
from typing import IO

from skipstone.common.identifiers import new_id
from skipstone.store.backend.base import SPILL, data_folder
from skipstone.store.backend.disk import translating_os_errors
from skipstone.store.config import StorageContext
from skipstone.store.spill import scratch_files

_BUFFER_BYTES = 256 << 10


class TempFiles:
    """A folder of temporary files, which is deleted at the end of a `with` block.

    For a lake that is encrypted or in S3 they are scratch files, which the operating system cannot
    open. Otherwise they are ordinary local files. So use `reader` and `writer`, and not `open`.

    Attributes:
        is_used: Whether any path has been given out.
    """

    def __init__(self, storage: StorageContext) -> None:
        self.external_files = storage.external_files
        self.is_used = False
        self._scratch = storage.scratch if storage.is_staged else None
        # A data folder if possible, since a remote user's DuckDB can open nothing else.
        name = f"{SPILL}{new_id()}" if storage.options.read_only else data_folder(new_id())
        self._local = storage.spill_root / name
        self._folder = (
            scratch_files.PREFIX + self._local.name if self._scratch else str(self._local)
        )

    def __enter__(self) -> TempFiles:
        return self

    def __exit__(self, *_: object) -> None:
        if self.is_used and self._scratch:
            self._scratch.remove(self._folder)
        elif self.is_used:
            shutil.rmtree(self._local, ignore_errors=True)

    def new_path(self) -> str:
        """Return a path or URL for a new file, which DuckDB can use too."""
        self.is_used = True
        if not self._scratch:
            with translating_os_errors("create", self._local):
                self._local.mkdir(mode=0o700, parents=True, exist_ok=True)
        return f"{self._folder}/{new_id()}"

    def writer(self, path: str) -> IO[bytes]:
        if self._scratch:
            return io.BufferedWriter(self._scratch.open(path, "wb"), _BUFFER_BYTES)
        return open(path, "wb")

    def reader(self, path: str) -> IO[bytes]:
        """Open a temporary file, or a user's file, given the path or URL that DuckDB has for it."""
        for prefix, mount in (
            (scratch_files.PREFIX, self._scratch),
            ("s3://", self.external_files),
        ):
            if mount and path.startswith(prefix):
                return io.BufferedReader(mount.open(path, "rb"), _BUFFER_BYTES)
        return open(path, "rb")
