"""The arguments of `connect`, and the storage objects that are built from them."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from skipstone.errors import NotSupportedError, ProgrammingError, require
from skipstone.store import protected_paths
from skipstone.store.backend.base import StorageBackend
from skipstone.store.backend.cache_quota import CacheQuota
from skipstone.store.backend.cached_reader import CachedS3Reader
from skipstone.store.backend.disk import DiskBackend
from skipstone.store.backend.disk_cache import PAGE_BYTES, RangeCache
from skipstone.store.backend.external_files import ExternalFiles, is_remote
from skipstone.store.backend.s3 import S3Backend
from skipstone.store.backend.s3_client import S3Client
from skipstone.store.crypto.encryption import ENCRYPTED_PAGE_BYTES
from skipstone.store.memory_budget import MemoryBudget
from skipstone.store.spill.allocator import ScratchAllocator
from skipstone.store.spill.scratch_files import ScratchSpace

_CACHE_BYTES = 10 * 10**9
_SQLITE_URL = re.compile(r"sqlite[\w+]*://[^/]*/([^?]+)")
_SIZE = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class ConnectOptions:
    """The arguments of `connect`. Those that may hold a secret are never printed."""

    location: str
    catalog: str | None = field(default=None, repr=False)
    storage_options: Mapping[str, object] = field(default_factory=dict, repr=False)
    cache_dir: str | None = None
    cache_size: str | int | None = None
    spill_size: str | int | None = None
    key: str | None = field(default=None, repr=False)
    read_only: bool = False
    memory_limit: str | None = None
    threads: int | None = None
    memory: MemoryBudget | None = None
    """If given, it takes the place of `memory_limit`. A server divides its memory by itself."""


class StorageContext:
    """One lake's storage backend, disk cache and scratch (temporary) space, from the options.

    Constructing it writes nothing, and sends no request. It tells `protected_paths` of the lake's
    local files, so that no user's output overwrites them.

    Attributes:
        is_staged: Whether the lake is in S3 or encrypted. DuckDB then reaches the lake's files, and
            DuckDB's own spill, only through Skipstone.
        spill_root: The local folder under which temporary data is written.
        spill_bytes: The budget for that data, or None for most of the free disk.
        traffic: Counts the requests to S3, their bytes, and the cache's hits and misses.
    """

    def __init__(self, options: ConnectOptions) -> None:
        location, s3 = options.location, S3Client(options.storage_options)
        is_local = not is_remote(location)
        if is_local and ("://" in location or location in ("", ":memory:") or "\0" in location):
            shown = location.partition("://")[0] + "://..." if "://" in location else location
            raise NotSupportedError(f"A lake is a folder or s3://bucket/prefix, and not {shown!r}.")
        if not is_local and options.catalog is None:
            raise ProgrammingError(
                "A lake in S3 needs a catalog, such as postgresql://user@host/database."
            )
        cache_dir = cache_folder(options.cache_dir)
        capacity = size_in_bytes("cache_size", options.cache_size)
        capacity = _CACHE_BYTES if capacity is None else capacity
        if is_encrypted := options.key is not None:
            require("crypto")
        # The cache has ciphertext. With pages of this size, a read decrypts whole cached pages.
        page_bytes = ENCRYPTED_PAGE_BYTES if is_encrypted else PAGE_BYTES
        self.options = options
        self.cache_quota = CacheQuota(cache_dir, capacity)
        self.memory = options.memory or MemoryBudget.from_limit(
            size_in_bytes("memory_limit", options.memory_limit)
        )
        self.s3_reader = s3_reader = CachedS3Reader(
            s3, RangeCache(self.cache_quota, page_bytes, s3.traffic)
        )
        self.traffic = s3.traffic
        self.is_staged = is_encrypted or not is_local
        self.backend: StorageBackend = (
            DiskBackend(Path(location)) if is_local else S3Backend(location, s3_reader)
        )
        self.external_files = ExternalFiles(s3_reader, may_cache=not is_encrypted)
        # Beside the data, since the system's temporary folder is often in memory.
        self.spill_root = Path(self.backend.name) if is_local else cache_dir
        if is_local and options.read_only:
            self.spill_root = Path(tempfile.gettempdir())
        overflow = None if is_local or options.read_only else self.backend
        self.spill_bytes = size_in_bytes("spill_size", options.spill_size)
        self.scratch_allocator = ScratchAllocator(self.spill_root, self.spill_bytes, overflow)
        self.scratch = ScratchSpace(self.scratch_allocator, is_encrypted)
        protected_paths.protect_cache(cache_dir)
        if is_local:
            protected_paths.protect_lake(Path(self.backend.name))
        if sqlite := _SQLITE_URL.match(str(options.catalog)):
            for path in {sqlite[1], unquote(sqlite[1])}:  # only some versions of SQLAlchemy unquote
                protected_paths.protect_catalog(Path(os.path.expanduser(path)))


def cache_folder(given: str | None) -> Path:
    """Return the disk cache's folder: the given one, or else the user's default."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "skipstone")
    return Path(given or usual).expanduser().absolute()


def size_in_bytes(name: str, size: str | int | None) -> int | None:
    """Parse a size: '10GB' is 10 * 1000**3, and '10GiB' 10 * 1024**3. `name` is for the error."""
    if size is None:
        return None
    if not (match := _SIZE.fullmatch(str(size))):
        raise ProgrammingError(f"{name} is a size, such as '10GB', and not {size!r}.")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
