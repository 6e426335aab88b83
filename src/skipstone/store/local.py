"""A lake's folder on a local disk. Paths in and out of the store are relative to it."""

from __future__ import annotations

import errno
import json
import os
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from skipstone.errors import AccessError, ConflictError, CorruptionError, OperationalError
from skipstone.model.cube import DataFile
from skipstone.model.names import new_id

MARKER = "skipstone.json"
CATALOG_FILE = "skipstone.db"
DATA = "data"
SPILL = "spill-"
_CHUNK_BYTES = 1 << 20
_HARMLESS = ("skipstone.db", "skipstone.json", ".DS_Store", "lost+found", ".gitkeep")


class Identity(NamedTuple):
    """Written both in the folder and in the catalog, which ties them together."""

    uuid: str
    format_version: int


@contextmanager
def _explained(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        denied = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
        kind = AccessError if denied else OperationalError
        raise kind(f'Cannot {action} "{path}": {error.strerror}.') from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def data_folder(folder_id: str) -> str:
    """The id of a folder outside the lake is its absolute path."""
    return folder_id if os.path.isabs(folder_id) else f"{DATA}/{folder_id}"


def is_pipe(path: str) -> bool:
    """Whether the path is something that can be read only once, such as standard input."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


class LocalStore:
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        self._prefix = self.root.as_posix() + "/"
        if "\\" in self._prefix:  # DuckDB's writer takes it for a separator
            raise OperationalError(f'The path of a lake cannot hold a backslash: "{self.root}".')

    def locate(self, path: str) -> str:
        """The path by which DuckDB and other programs open the file."""
        return path if os.path.isabs(path) else self._prefix + path

    def identity(self) -> Identity | None:
        """None if the folder is absent or empty, and so may become a lake."""
        with _explained("open the lake", self.root):
            names = os.listdir(self.root) if self.root.exists() else []
            if MARKER in names:
                try:
                    marker = json.loads((self.root / MARKER).read_bytes())
                    return Identity(marker.get("uuid"), int(marker["format_version"]))
                except (ValueError, KeyError, TypeError, AttributeError):
                    raise CorruptionError(f'"{self.root / MARKER}" is damaged.') from None
        if strangers := sorted(name for name in names if not name.startswith(_HARMLESS)):
            raise OperationalError(
                f'"{self.root}" is not a Skipstone lake: it has no {MARKER}, and holds other '
                f'files, such as "{strangers[0]}". Name a new or empty folder.'
            )
        return None

    def create_root(self) -> None:
        with _explained("create the lake", self.root):
            missing = [folder for folder in (self.root, *self.root.parents) if not folder.exists()]
            self.root.mkdir(parents=True, exist_ok=True)
            for folder in missing:
                _sync(folder.parent)

    def write_identity(self, identity: Identity) -> None:
        self.replace(MARKER, json.dumps(identity._asdict()).encode() + b"\n")

    def replace(self, path: str, data: bytes) -> None:
        """Durably, and at one stroke. A file that has these bytes is left as it is."""
        target, draft = self.root / path, self.root / f"{path}.{new_id()}"
        with _explained("write", target):
            if not target.exists() or target.read_bytes() != data:
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(data)
                _sync(draft)
                draft.replace(target)
                for folder in target.parents[: len(Path(path).parts)]:
                    _sync(folder)

    def names(self, folder: str) -> list[str]:
        return list(self._contents(folder))

    def create_folder(self, folder: str) -> None:
        with _explained("create", self.root / folder):
            try:
                (self.root / folder).mkdir()
            except FileNotFoundError:
                (self.root / folder).parent.mkdir(parents=os.path.isabs(folder), exist_ok=True)
                _sync((self.root / folder).parent.parent)
                (self.root / folder).mkdir()

    def write(self, path: str, data: bytes) -> None:
        with _explained("write", self.root / path):
            (self.root / path).write_bytes(data)

    def write_pieces(self, path: str, pieces: Iterable[bytes]) -> int:
        """Gives the file's size."""
        with _explained("write", self.root / path), (self.root / path).open("wb") as file:
            return sum(map(file.write, pieces))

    def read(self, path: str) -> bytes:
        with self._opened(path) as file:
            return file.read()

    def read_range(self, path: str, start: int, size: int) -> bytes:
        with self._opened(path) as file:
            file.seek(start)
            if len(data := file.read(size)) < size:
                raise CorruptionError(f'The file "{self.root / path}" is damaged: it is cut short.')
        return data

    @contextmanager
    def _opened(self, path: str) -> Iterator[BinaryIO]:
        with _explained("read", self.root / path):
            try:
                with open(self.locate(path), "rb") as file:
                    yield file
            except FileNotFoundError:
                raise CorruptionError(f'The file "{self.root / path}" is missing.') from None

    def rename(self, path: str, new_path: str) -> None:
        with _explained("rename", self.root / path):
            (self.root / path).rename(self.root / new_path)

    def make_durable(self, folder: str) -> None:
        """Afterwards, the folder and the files in it survive a loss of power."""
        path = self.root / folder
        with _explained("write", path):
            for each in (*path.iterdir(), path, path.parent):
                _sync(each)

    def discard(self, path: str) -> None:
        """Remove a file or folder that no commit names, as far as that is possible."""
        if (self.root / path).is_dir():
            shutil.rmtree(self.root / path, ignore_errors=True)
        else:
            with suppress(FileNotFoundError, NotADirectoryError):
                (self.root / path).unlink()

    def delete(self, folder: str) -> None:
        """Unlike `discard`, this fails if something stays."""
        self.discard(folder)
        if (self.root / folder).exists():
            with _explained("delete", self.root / folder):
                shutil.rmtree(self.root / folder)

    def sizes(self, folder: str) -> dict[str, int]:
        """Of the files in a folder, which another process may be deleting."""
        return {f"{folder}/{name}": stat.st_size for name, stat in self._contents(folder).items()}

    def own_folders(self) -> list[str]:
        """Those of cubes and of spilled data, known by the form of their names."""
        with _explained("list", self.root):
            patterns = (f"{DATA}/{'[0-9a-f]' * 32}", f"{SPILL}{'[0-9a-f]' * 32}")
            found = (path for pattern in patterns for path in self.root.glob(pattern))
            return [path.relative_to(self.root).as_posix() for path in found]

    def idle_seconds(self, folder: str) -> float:
        """The time since the folder, or a file in it, was last written."""
        times = [stat.st_mtime for stat in self._contents(folder).values()]
        with suppress(FileNotFoundError):
            times.append((self.root / folder).stat().st_mtime)
        return time.time() - max(times) if times else 0

    def _contents(self, folder: str) -> dict[str, os.stat_result]:
        found = {}
        with _explained("list", self.root / folder), suppress(FileNotFoundError):
            for path in sorted((self.root / folder).iterdir()):
                with suppress(FileNotFoundError):
                    found[path.name] = path.stat()
        return found

    def checksum(self, path: str) -> int:
        """CRC-32."""
        checksum = 0
        with _explained("read", self.root / path), (self.root / path).open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                checksum = zlib.crc32(chunk, checksum)
        return checksum

    def is_unchanged(self, file: DataFile) -> bool:
        """Whether another writer's file is still the one that was listed."""
        with suppress(OSError):
            now = os.stat(file.path)
            modified = file.foreign and file.foreign.modified
            return (now.st_size, now.st_mtime_ns) == (file.bytes, modified)
        return False

    def verify(self, file: DataFile, content: bool = True) -> None:
        """Raise CorruptionError unless the file has the size, and `content`, that it was given."""
        path = self.root / file.path
        if file.foreign:
            if not self.is_unchanged(file):
                raise ConflictError(f'"{path}" was changed or removed while it was being read.')
            return
        with _explained("read", path):
            if not path.exists():
                raise CorruptionError(f'The data file "{path}" is missing.')
            if (size := path.stat().st_size) != file.bytes:
                raise CorruptionError(
                    f'The data file "{path}" is damaged: it has {size:,} bytes, '
                    f"and was written with {file.bytes:,}."
                )
        if content and self.checksum(file.path) != file.checksum:
            raise CorruptionError(f'The data file "{path}" is damaged: its checksum has changed.')
