"""A lake's folder on a local disk."""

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
from skipstone.store.backend.base import DATA, OWN_FOLDER, Folder, StorageBackend

UNFINISHED = ".part"


@contextmanager
def explained(action: str, path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        denied = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
        kind = AccessError if denied else OperationalError
        raise kind(f'Cannot {action} "{path}": {error.strerror}.') from error


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Disk(StorageBackend):
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        self.name = self.root.as_posix()
        if "\\" in self.name:  # DuckDB's writer takes it for a separator
            raise OperationalError(f'The path of a lake cannot hold a backslash: "{self.root}".')

    def create(self) -> None:
        """A new folder is its owner's alone, since whoever reads it needs no grant."""
        with explained("create the lake", self.root):
            self.make_folders(self.root, 0o700)

    @staticmethod
    def make_folders(path: Path, mode: int = 0o777) -> None:
        missing = [folder for folder in (path, *path.parents) if not folder.exists()]
        path.mkdir(mode, parents=True, exist_ok=True)
        for folder in missing:
            sync(folder.parent)

    def names(self, folder: str) -> list[str]:
        action = "list" if folder else "open the lake"
        with explained(action, self.root / folder), suppress(FileNotFoundError):
            return sorted(os.listdir(self.root / folder))
        return []

    def size(self, path: str) -> int:
        with self._opened(path) as file:
            return os.fstat(file.fileno()).st_size

    def get(self, path: str) -> bytes:
        with self._opened(path) as file:
            return file.read()

    def read(self, path: str, size: int, start: int, end: int, afresh: bool = False) -> bytes:
        with self._opened(path) as file:
            self.check_size(path, os.fstat(file.fileno()).st_size, size)
            file.seek(start)
            return file.read(end - start)

    def put(self, path: str, size: int, chunks: Iterable[bytes], is_hot: bool = False) -> None:
        with self._draft(path, chunks) as draft:
            draft.replace(self.root / path)

    def put_new(self, path: str, data: bytes) -> None:
        with self._draft(path, [data]) as draft:
            if not (self.root / path).exists():
                draft.replace(self.root / path)

    def folders(self, names: Collection[str] | None) -> dict[str, Folder]:
        if names is None:
            found = (*self.names(""), *(f"{DATA}/{name}" for name in self.names(DATA)))
            names = list(filter(OWN_FOLDER.fullmatch, found))
        return {name: self._folder(name) for name in names}

    def delete(self, folders: Mapping[str, Folder]) -> None:
        for path in (self.root / name for name in folders):
            shutil.rmtree(path, ignore_errors=True)  # another process may be at it too
            if path.exists():
                with explained("delete", path):
                    shutil.rmtree(path)

    def delete_files(self, paths: Collection[str]) -> None:
        for path in paths:
            with explained("delete", self.root / path):
                (self.root / path).unlink(missing_ok=True)

    def destroy(self) -> None:
        self.delete({"": Folder({}, 0)})

    def _folder(self, name: str) -> Folder:
        """Another process may be deleting it."""
        stats = {}
        for path in (name, *(f"{name}/{each}" for each in self.names(name))):
            with explained("list", self.root / name), suppress(FileNotFoundError):
                stats[path] = (self.root / path).stat()
        sizes = {path: stat.st_size for path, stat in stats.items() if path != name}
        return Folder(sizes, max((stat.st_mtime for stat in stats.values()), default=0))

    @contextmanager
    def _opened(self, path: str) -> Iterator[BinaryIO]:
        with explained("read", shown := self.show(path)):
            try:
                with open(shown, "rb") as file:
                    yield file
            except FileNotFoundError:
                raise self.missing(path) from None

    @contextmanager
    def _draft(self, path: str, chunks: Iterable[bytes]) -> Iterator[Path]:
        draft = self.root / f"{path}.{new_id()}{UNFINISHED}"
        with explained("write", self.root / path):
            self.make_folders(draft.parent)
            try:
                with draft.open("wb") as file:
                    file.writelines(chunks)
                sync(draft)
                yield draft
                sync(draft.parent)
            finally:
                draft.unlink(missing_ok=True)
