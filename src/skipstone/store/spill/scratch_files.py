"""Temporary files for a lake that is encrypted or in S3: DuckDB's spill, and drafts.

A file is a list of pieces, each as it was written. Pieces are packed into segments, which lie in
one nameless local file until its budget is used up, and then in a folder of the lake. A segment is
given back when no piece refers to it. The key that seals the pieces exists only in memory.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from skipstone.errors import CorruptionError
from skipstone.store.backend.file_handles import Handle
from skipstone.store.crypto.encryption import KEY_BYTES, Cipher
from skipstone.store.forks import OwningProcess
from skipstone.store.spill.allocator import ScratchAllocator, ScratchChunk

PREFIX = "skipstone://"

_PIECE_BYTES = 260 << 10  # a block of DuckDB's is one piece


class _Piece(NamedTuple):
    """The file's bytes from `start` to `end` begin at `skip` in what was written."""

    start: int
    end: int
    skip: int
    segment: ScratchChunk
    offset: int
    size: int
    nonce: bytes


class Scratch:
    """It is also DuckDB's mount for URLs with the PREFIX."""

    def __init__(self, segments: ScratchAllocator, encrypts: bool) -> None:
        self._pieces = _Pieces(segments, encrypts)
        self._files: dict[str, ScratchFile] = {}
        weakref.finalize(self._pieces, OwningProcess().run, segments.close)

    def find(self, url: str) -> ScratchFile | None:
        return self._files.get(url)

    def create(self, url: str) -> ScratchFile:
        file = self._files[url] = ScratchFile(self._pieces)
        return file

    def nameless(self) -> ScratchFile:
        """It lasts for as long as something refers to it."""
        return ScratchFile(self._pieces)

    def under(self, url: str) -> dict[str, ScratchFile]:
        """The file of that name, or those in that folder."""
        folder = f"{url}/"
        return {u: f for u, f in self._files.copy().items() if u == url or u.startswith(folder)}

    def rename(self, url: str, new_url: str) -> None:
        for each in self.under(url):
            self._files[new_url + each.removeprefix(url)] = self._files.pop(each)

    def open(self, url: str, mode: str) -> Handle:
        file = None if "w" in mode else self.find(url)
        if file is None and mode == "rb":
            raise FileNotFoundError(url)
        return Handle(file or self.create(url))

    def stat(self, url: str) -> tuple[int, int] | None:
        return (file.size, 0) if (file := self.find(url)) else None

    def glob(self, pattern: str) -> list[str]:
        return [pattern] if pattern in self._files else []

    def remove(self, url: str) -> None:
        for each in [url] if url in self._files else self.under(url):
            self._files.pop(each, None)


class _Pieces:
    def __init__(self, segments: ScratchAllocator, encrypts: bool) -> None:
        self._segments, self._numbers = segments, itertools.count()
        self._cipher = Cipher(os.urandom(KEY_BYTES)) if encrypts else None

    def write(self, start: int, data: memoryview) -> _Piece:
        nonce = next(self._numbers).to_bytes(12, "big")
        stored = self._cipher.encrypt(nonce, data, b"") if self._cipher else data
        segment, offset = self._segments.append(stored)
        return _Piece(start, start + len(data), 0, segment, offset, len(stored), nonce)

    def read(self, piece: _Piece, start: int, end: int) -> bytes:
        first = piece.skip + start - piece.start
        if not self._cipher:
            return piece.segment.read(piece.offset + first, end - start)
        data = self._cipher.decrypt(piece.nonce, piece.segment.read(piece.offset, piece.size), b"")
        if data is None:
            raise CorruptionError("Spilled data has been changed.")
        return data[first : first + end - start]


class ScratchFile:
    """Any part may be written again, from any thread."""

    def __init__(self, pieces: _Pieces) -> None:
        self.size = 0
        self._store = pieces
        self._pieces: list[_Piece] = []
        self._lock = threading.Lock()

    def write(self, start: int, data: bytes | memoryview) -> None:
        view = memoryview(data)
        for at in range(0, len(view), _PIECE_BYTES):
            piece = self._store.write(start + at, view[at : at + _PIECE_BYTES])
            with self._lock:
                self._replace(piece.start, piece.end, [piece])
                self.size = max(self.size, piece.end)

    def truncate(self, size: int) -> None:
        with self._lock:
            self._replace(size, max(size, self.size), [])
            self.size = size

    def read(self, start: int, end: int) -> bytes:
        with self._lock:
            pieces = self._pieces[self._within(start, end)]
        return b"".join(self._parts(pieces, start, end))

    def _parts(self, pieces: list[_Piece], start: int, end: int) -> Iterator[bytes]:
        """What was never written is zeros."""
        for piece in pieces:
            if piece.start > start:
                yield bytes(piece.start - start)
            yield self._store.read(piece, max(start, piece.start), min(end, piece.end))
            start = piece.end
        if start < end:
            yield bytes(end - start)

    def _within(self, start: int, end: int) -> slice:
        first = bisect_right(self._pieces, start, key=lambda piece: piece.end)
        return slice(first, bisect_left(self._pieces, end, first, key=lambda piece: piece.start))

    def _replace(self, start: int, end: int, new: list[_Piece]) -> None:
        old = self._pieces[within := self._within(start, end)]
        if old and old[0].start < start:
            new = [old[0]._replace(end=start), *new]
        if old and (last := old[-1]).end > end:
            new = [*new, last._replace(start=end, skip=last.skip + end - last.start)]
        self._pieces[within] = new
