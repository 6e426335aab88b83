"""The storage backend for a lake under a prefix of an S3 bucket."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from skipstone.store.backend.base import DATA, OWN_FOLDER, FolderListing, StorageBackend
from skipstone.store.backend.cached_reader import CachedS3Reader
from skipstone.store.backend.s3_client import SCHEME, FileInfo, NotFoundError, split_url

_LISTING_THREADS = 16


class S3Backend(StorageBackend):
    """A lake's files in S3. Ranged reads go through the disk cache, and check the object's size."""

    is_remote = True

    def __init__(self, url: str, s3_reader: CachedS3Reader) -> None:
        self.name = SCHEME + "/".join(filter(None, split_url(url)))
        self._s3_reader, self._s3 = s3_reader, s3_reader.s3

    def list_names(self, folder: str) -> list[str]:
        return self._s3.list_names(self.display_path(folder))

    def size(self, path: str) -> int:
        if (found := self._s3.head(self.display_path(path))) is None:
            raise self.missing_file_error(path)
        return found.size

    def get(self, path: str) -> bytes:
        try:
            return self._s3.get(self.display_path(path))[0]
        except NotFoundError:
            raise self.missing_file_error(path) from None

    def read(self, path: str, size: int, start: int, end: int, bypass_cache: bool = False) -> bytes:
        read = self._s3_reader.fetch if bypass_cache else self._s3_reader.read
        return read(self._file_info(path, size), start, end, partial(self._check, path, size))

    def prefetch(self, path: str, size: int) -> None:
        self._s3_reader.prefetch(self._file_info(path, size), partial(self._check, path, size))

    def cached_bytes(self, path: str, size: int) -> int:
        return self._s3_reader.cache.cached_bytes(
            self._s3_reader.cache_name(self._file_info(path, size))
        )

    def evict(self, path: str, size: int) -> None:
        self._s3_reader.cache.evict(self._s3_reader.cache_name(self._file_info(path, size)))

    def put(self, path: str, size: int, chunks: Iterable[bytes], fill_cache: bool = False) -> None:
        self._s3.put(self.display_path(path), size, chunks)
        self.evict(path, size)
        name, offset = self._s3_reader.cache_name(self._file_info(path, size)), 0
        for data in _page_aligned(chunks, self._s3_reader.cache.page_bytes) if fill_cache else ():
            self._s3_reader.cache.fill(name, size, offset, data)
            offset += len(data)

    def put_if_absent(self, path: str, data: bytes) -> None:
        self._s3.put_if_absent(self.display_path(path), data)

    def list_folders(self, names: Collection[str] | None) -> dict[str, FolderListing]:
        listed = names
        if listed is None:
            listed = [DATA, *filter(OWN_FOLDER.fullmatch, self.list_names(""))]
        with ThreadPoolExecutor(_LISTING_THREADS) as pool:
            listings = list(pool.map(self._s3.walk, map(self.display_path, listed)))
        found = dict.fromkeys(names or (), FolderListing({}, 0))
        for prefix, listing in zip(listed, listings, strict=True):
            for info in listing:
                path = info.path.removeprefix(f"{self.name}/")
                name = "/".join(path.split("/")[:2]) if prefix == DATA else prefix
                if names is not None or OWN_FOLDER.fullmatch(name):
                    sizes, modified = found.get(name, FolderListing({}, 0))
                    sizes = sizes or {}
                    sizes[path] = info.size
                    found[name] = FolderListing(sizes, max(modified, info.modified / 1e9))
        return found

    def delete_folders(self, folders: Mapping[str, FolderListing]) -> None:
        sizes = {path: size for each in folders.values() for path, size in each.sizes.items()}
        self.delete_files(sizes)
        for path, size in sizes.items():
            self.evict(path, size)

    def delete_files(self, paths: Collection[str]) -> None:
        self._s3.delete(list(map(self.display_path, paths)))

    def destroy(self) -> None:
        sizes = {e.path.removeprefix(f"{self.name}/"): e.size for e in self._s3.walk(self.name)}
        self.delete_folders({"": FolderListing(sizes, 0)})

    def _file_info(self, path: str, size: int) -> FileInfo:
        """Return a file's description for the cache. It needs no time, since no path is reused.

        REKEY does rewrite files in place, but a reader that then fails to decrypt evicts the file.
        """
        return FileInfo(self.display_path(path), size, 0)

    def _check(self, path: str, size: int, found: FileInfo | None) -> None:
        if found is None:
            raise self.missing_file_error(path) from None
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
