"""The store of a lake that is on a local disk and not encrypted."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress

import pyarrow as pa

from skipstone.model.state.cube import DataFile
from skipstone.store.backend.disk import DiskBackend, sync, translating_os_errors
from skipstone.store.backend.external_files import ExternalFiles
from skipstone.store.checksums import ByteRange, Chunks
from skipstone.store.store import Store
from skipstone.store.verified_pages import read_verified, verify_chunks, were_verified


class DirectStore(Store):
    """A store whose files DuckDB reads and writes directly, with no call into Python.

    A new file has its final path from the start, so making it durable only takes a sync.
    """

    def __init__(self, disk: DiskBackend, external_files: ExternalFiles) -> None:
        super().__init__(disk, external_files)
        self._disk, self._root = disk, disk.root

    def needs_verifying(self, file: DataFile, wanted: tuple[Chunks, ...]) -> bool:
        return not (file.external or were_verified(self._disk, file, wanted))

    def verify_ahead(self, file: DataFile, wanted: tuple[Chunks, ...]) -> None:
        if file.checksum is not None and not file.external:
            verify_chunks(self._disk, file, wanted)

    def read_verified(self, file: DataFile, ranges: Sequence[ByteRange]) -> list[bytes]:
        return read_verified(self._disk, file, ranges)

    def locate(self, path: str, size: int | None = None) -> str:
        return self.backend.display_path(path)

    def open(self, file: DataFile) -> pa.NativeFile:
        return pa.OSFile(self.locate(file.path))

    def read(self, path: str, size: int | None = None) -> bytes:
        return self.backend.get(path)

    def read_range(
        self, path: str, size: int, start: int, count: int, bypass_cache: bool = False
    ) -> bytes:
        return self.backend.read(path, size, start, start + count)

    def create_folder(self, folder: str) -> None:
        with translating_os_errors("create", path := self._root / folder):
            try:
                path.mkdir(exist_ok=True)
            except FileNotFoundError:
                DiskBackend.make_folders(path.parent)
                path.mkdir(exist_ok=True)

    def write_chunks(self, path: str, chunks: Iterable[bytes]) -> int:
        with (
            translating_os_errors("write", self._root / path),
            (self._root / path).open("wb") as file,
        ):
            return sum(map(file.write, chunks))

    def write_at(self, path: str, offset: int, data: bytes) -> None:
        with translating_os_errors("write", full := self._root / path), full.open("r+b") as file:
            file.seek(offset)
            file.write(data)

    def rename(self, folder: str, new_folder: str) -> None:
        with translating_os_errors("rename", self._root / folder):
            (self._root / folder).rename(self._root / new_folder)

    def make_durable(self, folder: str, owner_id: str) -> None:
        with translating_os_errors("write", path := self._root / folder):
            for each in (*path.iterdir(), path, path.parent):
                sync(each)

    def discard(self, path: str) -> None:
        if (self._root / path).is_dir():
            shutil.rmtree(self._root / path, ignore_errors=True)
        else:
            with suppress(FileNotFoundError, NotADirectoryError):
                (self._root / path).unlink()
