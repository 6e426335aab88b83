"""The storage backend for a lake under a prefix of an S3 bucket."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from skipstone.store.backend.base import DATA, OWN_FOLDER, Folder, StorageBackend
from skipstone.store.backend.cached_reader import CachedS3Reader
from skipstone.store.backend.s3_client import SCHEME, FileInfo, NotFoundError, split

_LISTING_THREADS = 16


class S3Backend(StorageBackend):
    """A lake's files in S3. Ranged reads go through the disk cache, and check the object's size."""

    is_remote = True

    def __init__(self, url: str, s3_reader: CachedS3Reader) -> None:
        self.name = SCHEME + "/".join(filter(None, split(url)))
        self._s3_reader, self._s3 = s3_reader, s3_reader.s3

    def names(self, folder: str) -> list[str]:
        return self._s3.names(self.show(folder))

    def size(self, path: str) -> int:
        if (found := self._s3.head(self.show(path))) is None:
            raise self.missing(path)
        return found.size

    def get(self, path: str) -> bytes:
        try:
            return self._s3.get(self.show(path))[0]
        except NotFoundError:
            raise self.missing(path) from None

    def read(self, path: str, size: int, start: int, end: int, bypass_cache: bool = False) -> bytes:
        read = self._s3_reader.fetch if bypass_cache else self._s3_reader.read
        return read(self._file_info(path, size), start, end, partial(self._check, path, size))

    def prefetch(self, path: str, size: int) -> None:
        self._s3_reader.prefetch(self._file_info(path, size), partial(self._check, path, size))

    def forget(self, path: str, size: int) -> None:
        self._s3_reader.cache.forget(self._s3_reader.name_of(self._file_info(path, size)))

    def put(self, path: str, size: int, chunks: Iterable[bytes], fill_cache: bool = False) -> None:
        self._s3.put(self.show(path), size, chunks)
        self.forget(path, size)
        name, offset = self._s3_reader.name_of(self._file_info(path, size)), 0
        for data in _page_aligned(chunks, self._s3_reader.cache.block) if fill_cache else ():
            self._s3_reader.cache.fill(name, size, offset, data)
            offset += len(data)

    def put_new(self, path: str, data: bytes) -> None:
        self._s3.put_new(self.show(path), data)

    def folders(self, names: Collection[str] | None) -> dict[str, Folder]:
        listed = names
        if listed is None:
            listed = [DATA, *filter(OWN_FOLDER.fullmatch, self.names(""))]
        with ThreadPoolExecutor(_LISTING_THREADS) as pool:
            listings = list(pool.map(self._s3.walk, map(self.show, listed)))
        found = dict.fromkeys(names or (), Folder({}, 0))
        for prefix, listing in zip(listed, listings, strict=True):
            for info in listing:
                path = info.path.removeprefix(f"{self.name}/")
                name = "/".join(path.split("/")[:2]) if prefix == DATA else prefix
                if names is not None or OWN_FOLDER.fullmatch(name):
                    sizes, modified = found.get(name, Folder({}, 0))
                    sizes = sizes or {}
                    sizes[path] = info.size
                    found[name] = Folder(sizes, max(modified, info.modified / 1e9))
        return found

    def delete(self, folders: Mapping[str, Folder]) -> None:
        sizes = {path: size for each in folders.values() for path, size in each.sizes.items()}
        self.delete_files(sizes)
        for path, size in sizes.items():
            self.forget(path, size)

    def delete_files(self, paths: Collection[str]) -> None:
        self._s3.delete(list(map(self.show, paths)))

    def destroy(self) -> None:
        sizes = {e.path.removeprefix(f"{self.name}/"): e.size for e in self._s3.walk(self.name)}
        self.delete({"": Folder(sizes, 0)})

    def _file_info(self, path: str, size: int) -> FileInfo:
        """Return a file's description for the cache. It needs no time, since no path is reused."""
        return FileInfo(self.show(path), size, 0)

    def _check(self, path: str, size: int, found: FileInfo | None) -> None:
        if found is None:
            raise self.missing(path) from None
        self.check_size(path, found.size, size)


def _page_aligned(chunks: Iterable[bytes], page_bytes: int) -> Iterator[bytes]:
    """Yield the same bytes in chunks that end at page boundaries, but for the last."""
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        cut = len(data) // page_bytes * page_bytes
        rest = data[cut:]
        yield from [data[:cut]] if cut else ()
    yield from [rest] if rest else ()
