"""Encrypted files, of which any range can be read. docs/internals/storage-format.md describes them.

    block 0 | block 1 | ... | the table key's id, and the file's own key wrapped by that

A block is bound to its file's key and to its number, and that key to the lake, the path and the
size. So a file that is changed, cut or swapped does not open.
"""

from __future__ import annotations

import hmac
import io
import os
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from skipstone.errors import CorruptionError
from skipstone.store.backend.base import StorageBackend
from skipstone.store.backend.disk_cache import BLOCK
from skipstone.store.backend.file_handles import Readable

KEY_BYTES = 32

_NONCE, _TAG, _ID = 12, 16, 16
SEALED_BLOCK = BLOCK + _TAG
_MAGIC = b"SKE1"
_TRAILER = _ID + _NONCE + KEY_BYTES + _TAG + len(_MAGIC)
_BLOCKS_AT_ONCE = 128
_ATTEMPTS = 3


class Cipher:
    """AES-256-GCM."""

    def __init__(self, secret: bytes) -> None:
        from cryptography.exceptions import InvalidTag  # of an extra, and slow to import
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._cipher, self._failures = AESGCM(secret), (InvalidTag, ValueError)
        self.encrypt: Callable[[bytes, Any, bytes], bytes] = self._cipher.encrypt

    def decrypt(self, nonce: bytes, data: bytes | memoryview, context: bytes) -> bytes | None:
        try:
            return self._cipher.decrypt(nonce, data, context)
        except self._failures:
            return None

    def decrypt_into(
        self, nonce: bytes, data: memoryview, context: bytes, room: memoryview
    ) -> bool:
        try:
            self._cipher.decrypt_into(nonce, data, context, room)
        except self._failures:
            return False
        return True


class EncryptionKey:
    def __init__(self, id_: str, secret: bytes) -> None:
        self.id, self.secret = id_, secret
        self._cipher, self._naming = Cipher(secret), hmac.digest(secret, b"names", "sha256")

    def name_for(self, data: bytes) -> str:
        """Without the key, a guess at the data cannot be checked against it."""
        return hmac.digest(self._naming, data, "sha256").hex()

    def seal(self, data: bytes, context: str) -> bytes:
        return (nonce := os.urandom(_NONCE)) + self._cipher.encrypt(nonce, data, context.encode())

    def unseal(self, sealed: bytes, context: str) -> bytes | None:
        """None unless this key has sealed just these bytes, for that context."""
        return self._cipher.decrypt(sealed[:_NONCE], sealed[_NONCE:], context.encode())


class KeyProvider(Protocol):
    """A lake's table keys."""

    lake_id: str

    def active(self, owner_id: str) -> EncryptionKey: ...

    def find(self, key_id: str) -> EncryptionKey | None: ...


def sealed_size(size: int) -> int:
    return size + -(-size // BLOCK) * _TAG + _TRAILER


def plain_size(sealed: int) -> int:
    return max(0, sealed - _TRAILER - -(-(sealed - _TRAILER) // SEALED_BLOCK) * _TAG)


class EncryptingStream:
    """The chunks of a sealed file. They are the same each time."""

    def __init__(
        self,
        source: Readable,
        path: str,
        key: EncryptionKey,
        lake_id: str,
        at_last: Callable[[], None] = lambda: None,
    ) -> None:
        self.size, self._at_last = sealed_size(source.size), at_last
        self._source, self._path = source, path.encode()
        self._cipher = Cipher(secret := os.urandom(KEY_BYTES))
        wrapped = key.seal(secret, _context(lake_id, path, source.size))
        self._trailer = bytes.fromhex(key.id) + wrapped + _MAGIC

    def __iter__(self) -> Iterator[bytes]:
        size, step = self._source.size, BLOCK * _BLOCKS_AT_ONCE
        for start in range(0, size, step):
            data = memoryview(self._source.read(start, min(size, start + step)))
            yield b"".join(
                self._cipher.encrypt(
                    _nonce((start + at) // BLOCK), data[at : at + BLOCK], self._path
                )
                for at in range(0, len(data), BLOCK)
            )
        self._at_last()
        yield self._trailer


class DecryptingReader:
    """The plain bytes of a sealed file, which REKEY may replace while it is being read."""

    def __init__(
        self, place: StorageBackend, path: str, size: int, keys: KeyProvider, afresh: bool = False
    ) -> None:
        self.size = size
        self._place, self._path, self._keys, self._afresh = place, path, keys, afresh
        self._sealed_size = sealed_size(size)
        self._cipher: Cipher | None = None

    @property
    def key_id(self) -> str:
        return self._trailer()[:_ID].hex()

    def read(self, start: int, end: int) -> bytes:
        for _ in range(_ATTEMPTS):
            self._cipher = cipher = self._cipher or self._unwrap()
            if cipher and (data := self._decrypt(cipher, start, end)) is not None:
                return data
            self._cipher = None
            self._place.forget(self._path, self._sealed_size)
        raise CorruptionError(
            f'The encrypted file "{self._place.show(self._path)}" is damaged: it has been changed, '
            "or is another file."
        )

    def _decrypt(self, cipher: Cipher, start: int, end: int) -> bytes | None:
        first, last, path = start // BLOCK, -(-end // BLOCK), self._path.encode()
        data = memoryview(
            self._raw(first * SEALED_BLOCK, min(last * SEALED_BLOCK, self._sealed_size - _TRAILER))
        )
        plain = io.BytesIO(bytes(end - start))  # which gives its bytes away without a copy
        with plain.getbuffer() as room:
            for number, at in enumerate(range(0, len(data), SEALED_BLOCK), first):
                sealed, low = data[at : at + SEALED_BLOCK], number * BLOCK - start
                high = low + len(sealed) - _TAG
                if low >= 0 and high <= len(room):
                    if not cipher.decrypt_into(_nonce(number), sealed, path, room[low:high]):
                        return None
                elif (block := cipher.decrypt(_nonce(number), sealed, path)) is not None:
                    room[max(low, 0) : high] = block[max(-low, 0) : len(room) - low]
                else:
                    return None
        return plain.getvalue()

    def _unwrap(self) -> Cipher | None:
        trailer = self._trailer()
        key = self._keys.find(trailer[:_ID].hex()) if trailer.endswith(_MAGIC) else None
        context = _context(self._keys.lake_id, self._path, self.size)
        secret = key and key.unseal(trailer[_ID : -len(_MAGIC)], context)
        return Cipher(secret) if secret else None

    def _trailer(self) -> bytes:
        return self._raw(self._sealed_size - _TRAILER, self._sealed_size)

    def _raw(self, start: int, end: int) -> bytes:
        return self._place.read(self._path, self._sealed_size, start, end, self._afresh)


def _nonce(block: int) -> bytes:
    return block.to_bytes(_NONCE, "big")


def _context(lake_id: str, path: str, size: int) -> str:
    return f"{lake_id} {path} {size}"
