"""The storage backend for a lake in a local folder, and helpers for local files."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from skipstone.common.identifiers import new_id
from skipstone.errors import AccessError, OperationalError
from skipstone.store.backend.base import DATA, OWN_FOLDER, FolderListing, StorageBackend

UNFINISHED_SUFFIX = ".part"
"""The suffix of a file that is being written, or whose writer has crashed."""


@contextmanager
def translating_os_errors(action: str, path: object) -> Iterator[None]:
    """Raise an OSError as Skipstone's error: `Cannot <action> "<path>": <cause>.`"""
    try:
        yield
    except OSError as error:
        denied = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
        kind = AccessError if denied else OperationalError
        raise kind(f'Cannot {action} "{path}": {error.strerror}.') from error


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class DiskBackend(StorageBackend):
    """A lake's folder on a local disk. A file is written under a temporary name, then renamed."""

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        self.name = self.root.as_posix()
        if "\\" in self.name:  # DuckDB's writer takes it for a separator
            raise OperationalError(f'The path of a lake cannot hold a backslash: "{self.root}".')

    def create(self) -> None:
        """Create the folder for its owner alone, since whoever can read it needs no grant."""
        with translating_os_errors("create the lake", self.root):
            self.make_folders(self.root, 0o700)

    @staticmethod
    def make_folders(path: Path, mode: int = 0o777) -> None:
        """Create a folder and its missing parents, so that they survive a loss of power."""
        missing = [folder for folder in (path, *path.parents) if not folder.exists()]
        path.mkdir(mode, parents=True, exist_ok=True)
        for folder in missing:
            sync(folder.parent)

    def list_names(self, folder: str) -> list[str]:
        action = "list" if folder else "open the lake"
        with translating_os_errors(action, self.root / folder), suppress(FileNotFoundError):
            return sorted(os.listdir(self.root / folder))
        return []

    def size(self, path: str) -> int:
        with self._opened(path) as file:
            return os.fstat(file.fileno()).st_size

    def get(self, path: str) -> bytes:
        with self._opened(path) as file:
            return file.read()

    def read(self, path: str, size: int, start: int, end: int, bypass_cache: bool = False) -> bytes:
        with self.opened(path, size) as descriptor:
            return os.pread(descriptor, end - start, start)

    @contextmanager
    def opened(self, path: str, size: int) -> Iterator[int]:
        """Yield a descriptor of the file, which must have this size."""
        shown = self.display_path(path)
        try:  # without `_opened`, whose layers take as long as a lookup's reads
            descriptor = os.open(shown, os.O_RDONLY)
            try:
                self.check_size(path, os.fstat(descriptor).st_size, size)
                yield descriptor
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            raise self.missing_file_error(path) from None
        except OSError:
            with translating_os_errors("read", shown):
                raise

    def put(self, path: str, size: int, chunks: Iterable[bytes], fill_cache: bool = False) -> None:
        with self._temporary_file(path, chunks) as temporary:
            temporary.replace(self.root / path)

    def put_if_absent(self, path: str, data: bytes) -> None:
        """Write the file unless it exists.

        The test and the write are two steps. The only such file is the lake's marker, whose writer
        reads it back to see whether it has won.
        """
        with self._temporary_file(path, [data]) as temporary:
            if not (self.root / path).exists():
                temporary.replace(self.root / path)

    def list_folders(self, names: Collection[str] | None) -> dict[str, FolderListing]:
        if names is None:
            found = (*self.list_names(""), *(f"{DATA}/{name}" for name in self.list_names(DATA)))
            names = list(filter(OWN_FOLDER.fullmatch, found))
        return {name: self._list_folder(name) for name in names}

    def delete_folders(self, folders: Mapping[str, FolderListing]) -> None:
        for path in (self.root / name for name in folders):
            shutil.rmtree(path, ignore_errors=True)  # another process may be deleting it too
            if path.exists():
                with translating_os_errors("delete", path):
                    shutil.rmtree(path)

    def delete_files(self, paths: Collection[str]) -> None:
        for path in paths:
            with translating_os_errors("delete", self.root / path):
                (self.root / path).unlink(missing_ok=True)

    def destroy(self) -> None:
        self.delete_folders({"": FolderListing({}, 0)})

    def _list_folder(self, name: str) -> FolderListing:
        """List a folder, which another process may be deleting meanwhile."""
        stats = {}
        for path in (name, *(f"{name}/{each}" for each in self.list_names(name))):
            with translating_os_errors("list", self.root / name), suppress(FileNotFoundError):
                stats[path] = (self.root / path).stat()
        sizes = {path: stat.st_size for path, stat in stats.items() if path != name}
        return FolderListing(sizes, max((stat.st_mtime for stat in stats.values()), default=0))

    @contextmanager
    def _opened(self, path: str) -> Iterator[BinaryIO]:
        with translating_os_errors("read", shown := self.display_path(path)):
            try:
                with open(shown, "rb") as file:
                    yield file
            except FileNotFoundError:
                raise self.missing_file_error(path) from None

    @contextmanager
    def _temporary_file(self, path: str, chunks: Iterable[bytes]) -> Iterator[Path]:
        """Write and sync a temporary file beside `path`, and yield it for the caller to rename."""
        temporary = self.root / f"{path}.{new_id()}{UNFINISHED_SUFFIX}"
        with translating_os_errors("write", self.root / path):
            self.make_folders(temporary.parent)
            try:
                with temporary.open("wb") as file:
                    file.writelines(chunks)
                sync(temporary)
                yield temporary
                sync(temporary.parent)
            finally:
                temporary.unlink(missing_ok=True)
