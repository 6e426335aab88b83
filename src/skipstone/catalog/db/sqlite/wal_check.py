"""Detects commits that damage to SQLite's write-ahead log has made unreadable.

After a crash, SQLite takes the first frame with a wrong checksum for the end of the log, and drops
the rest in silence. That is right only for a commit that was cut short, which nothing can follow,
and which the log's index (the file -shm) has not recorded. The formats are described at
https://www.sqlite.org/fileformat2.html#walformat and https://www.sqlite.org/walformat.html.

After a process has crashed, the index is exact. After a loss of power it may be behind the log, and
in a copy of an open catalog it may also be ahead. An extended attribute on the index, which
`mark_index` sets, tells the first case from the other two.
"""

from __future__ import annotations

import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skipstone.common.system import boot_id
from skipstone.errors import CorruptionError

_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24
_BYTE_ORDERS = {0x377F0682: "<u4", 0x377F0683: ">u4"}  # by magic number, of the checksums' input
# The first three fields of `_IndexState`. The header is stored twice, and `checkpointed` follows.
_INDEX_HEADER = struct.Struct("=8xI4xI12x8s8x")
_ORIGIN = "user.skipstone.origin"

Words = NDArray[np.uint32]


class _IndexState(NamedTuple):
    """What the WAL index says about the log.

    Attributes:
        commits: How many commits the index has seen since it was built.
        frames: How many frames of the log are committed and synced.
        salt: Identifies the log that the index describes.
        checkpointed: How many of those frames have been copied into the database.
        is_exact: The index is neither a copy, nor from before the machine's last restart.
    """

    commits: int = 0
    frames: int = 0
    salt: bytes = b""
    checkpointed: int = 0
    is_exact: bool = False


def mark_index(database: Path) -> None:
    """Mark an index that SQLite has just built with this boot's id and the file's inode."""
    with suppress(OSError):  # the file system has no extended attributes
        os.setxattr(index := Path(f"{database}-shm"), _ORIGIN, _origin(index))


def check_log(database: Path) -> None:
    """Raise CorruptionError if commits are lost. No connection may have the database open."""
    log, index = Path(f"{database}-wal"), Path(f"{database}-shm")
    index_state = _read_index(index)
    if not log.exists():
        if index_state.frames > index_state.checkpointed:
            raise CorruptionError(
                f'The catalog\'s write-ahead log "{log}" is missing, and the latest commits with '
                f'it. Put it back or, to go on without them, delete "{index}".'
            )
    elif (offset := _find_damage(log, index_state)) is not None:
        raise CorruptionError(
            f'The catalog\'s write-ahead log "{log}" is damaged after byte {offset}, so the latest '
            "commits cannot be read. Restore a backup. To go on without them instead, copy the "
            f'lake, truncate that file to {offset} bytes, delete "{index}", and run check.'
        )


def _read_index(path: Path) -> _IndexState:
    size = _INDEX_HEADER.size
    data = path.read_bytes() if path.exists() else b""
    if len(data) < 2 * size + 4 or data[:size] != data[size : 2 * size]:
        return _IndexState()
    is_exact = False
    with suppress(OSError):
        is_exact = os.getxattr(path, _ORIGIN) == _origin(path)
    [checkpointed] = struct.unpack_from("=I", data, 2 * size)
    return _IndexState(*_INDEX_HEADER.unpack_from(data))._replace(
        checkpointed=checkpointed, is_exact=is_exact
    )


def _origin(index: Path) -> bytes:
    return f"{boot_id()} {index.stat().st_ino}".encode()


def _find_damage(log: Path, index_state: _IndexState) -> int | None:
    """Return the offset at which the last readable commit ends, if commits after it are lost.

    Return None if nothing is lost, and 0 if the whole log is unusable.
    """
    if log.stat().st_size <= _HEADER_BYTES:
        return 0 if index_state.is_exact and index_state.frames > index_state.checkpointed else None
    data = np.memmap(log, np.uint8, "r")
    header = np.asarray(data[:_HEADER_BYTES]).view(">u4").reshape(1, -1)
    order = _BYTE_ORDERS.get(int(header[0, 0]))
    if order is None or (_checksums([header[:, :6].view(order)], 0) != header[:, 6:]).any():
        return 0

    frame_bytes = _FRAME_HEADER_BYTES + int(header[0, 2])
    count = (len(data) - _HEADER_BYTES) // frame_bytes
    frame_data = np.asarray(data[_HEADER_BYTES : _HEADER_BYTES + count * frame_bytes])
    frames = frame_data.view(">u4").reshape(count, frame_bytes // 4)
    # A frame's words: page number, database size (0 unless it commits), 2 salts, 2 checksums, page.
    salts, stored = frames[:, 2:4], frames[:, 4:6]
    previous = np.concatenate([header[:, 6:], stored])[:count]
    computed = _checksums([frames[:, :2].view(order), frames[:, 6:].view(order)], previous)
    is_valid = (salts == header[:, 4:6]).all(axis=1) & (computed == stored).all(axis=1)
    # The file is reused, so it may end in frames that are checkpointed, and have other salts.
    is_current = (salts == header[:, 4:6]).any(axis=1) | ~salts.any(axis=1)
    commits = np.flatnonzero((frames[:, 1] != 0) & is_current & salts.any(axis=1))

    valid_frames = count if is_valid.all() else int(is_valid.argmin())
    readable, unreadable = commits[commits < valid_frames], commits[commits >= valid_frames]
    readable_frames = int(readable[-1]) + 1 if len(readable) else 0
    is_indexed = index_state.salt == header[:, 4:6].tobytes()
    if index_state.is_exact and not is_indexed and index_state.frames > index_state.checkpointed:
        return 0  # it is another log, such as an older one
    if is_indexed and index_state.frames > readable_frames:
        # A log that just ends after a commit may have been copied before its index was.
        has_remains = is_current[readable_frames:].any() or len(data) > _HEADER_BYTES + len(
            frame_data
        )
        is_damaged = index_state.is_exact or has_remains
    elif is_indexed and index_state.is_exact and index_state.commits:
        is_damaged = False  # what follows is from writers that were killed as they committed
    else:
        is_damaged = len(unreadable) > 0 and is_valid[unreadable[0] + 1 :].any()
    return _HEADER_BYTES + readable_frames * frame_bytes if is_damaged else None


def _checksums(arrays: list[Words], start: Words | int) -> Words:
    """Return SQLite's checksum, a pair of words, for each row of these arrays side by side.

    Args:
        start: The checksum that each row continues from.
    """
    sums = np.full((len(arrays[0]), 2), start, np.uint32)
    first, second = sums.T
    for words in arrays:
        for at in range(0, words.shape[1], 2):
            first += words[:, at] + second
            second += words[:, at + 1] + first
    return sums
