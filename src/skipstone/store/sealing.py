"""Encrypted files, of which any range can be read. docs/format.md describes them.

    block 0 | block 1 | ... | the table key's id, and the file's own key wrapped by that

A block is bound to its file's key and to its number, and that key to the lake, the path and the
size. So a file that is changed, cut or swapped does not open.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from skipstone.errors import CorruptionError
from skipstone.store.cache import BLOCK
from skipstone.store.handles import Readable
from skipstone.store.place import Place

KEY_BYTES = 32

_NONCE, _TAG, _ID = 12, 16, 16
_PLAIN = BLOCK - _TAG  # so that a sealed block is one of the cache's
_MAGIC = b"SKE1"
_TRAILER = _ID + _NONCE + KEY_BYTES + _TAG + len(_MAGIC)
_BLOCKS_AT_ONCE = 128
_ATTEMPTS = 3


class Cipher:
    """AES-256-GCM."""

    def __init__(self, secret: bytes) -> None:
        from cryptography.exceptions import InvalidTag  # of an extra, and slow to import
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        cipher, self._failures = AESGCM(secret), (InvalidTag, ValueError)
        self.encrypt: Callable[[bytes, Any, bytes], bytes] = cipher.encrypt
        self._decrypt: Callable[[bytes, Any, bytes], bytes] = cipher.decrypt

    def decrypt(self, nonce: bytes, data: bytes | memoryview, context: bytes) -> bytes | None:
        try:
            return self._decrypt(nonce, data, context)
        except self._failures:
            return None


class Key:
    def __init__(self, id_: str, secret: bytes) -> None:
        self.id = id_
        self._cipher = Cipher(secret)

    def seal(self, data: bytes, context: str) -> bytes:
        return (nonce := os.urandom(_NONCE)) + self._cipher.encrypt(nonce, data, context.encode())

    def unseal(self, sealed: bytes, context: str) -> bytes | None:
        """None unless this key has sealed just these bytes, for that context."""
        return self._cipher.decrypt(sealed[:_NONCE], sealed[_NONCE:], context.encode())


class Keys(Protocol):
    """A lake's table keys."""

    lake_id: str

    def active(self, owner_id: str) -> Key: ...

    def find(self, key_id: str) -> Key | None: ...


def sealed_size(size: int) -> int:
    return size + -(-size // _PLAIN) * _TAG + _TRAILER


def plain_size(sealed: int) -> int:
    return max(0, sealed - _TRAILER - -(-(sealed - _TRAILER) // BLOCK) * _TAG)


class Sealed:
    """The chunks of a sealed file. They are the same each time."""

    def __init__(self, source: Readable, path: str, key: Key, lake_id: str) -> None:
        self.size = sealed_size(source.size)
        self._source, self._path = source, path.encode()
        self._cipher = Cipher(secret := os.urandom(KEY_BYTES))
        wrapped = key.seal(secret, _context(lake_id, path, source.size))
        self._trailer = bytes.fromhex(key.id) + wrapped + _MAGIC

    def __iter__(self) -> Iterator[bytes]:
        size, step = self._source.size, _PLAIN * _BLOCKS_AT_ONCE
        for start in range(0, size, step):
            data = memoryview(self._source.read(start, min(size, start + step)))
            yield b"".join(
                self._cipher.encrypt(
                    _nonce((start + at) // _PLAIN), data[at : at + _PLAIN], self._path
                )
                for at in range(0, len(data), _PLAIN)
            )
        yield self._trailer


class Opened:
    """The plain bytes of a sealed file, which REKEY may replace while it is being read."""

    def __init__(
        self, place: Place, path: str, size: int, keys: Keys, afresh: bool = False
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
        first, last, path = start // _PLAIN, -(-end // _PLAIN), self._path.encode()
        data = memoryview(self._raw(first * BLOCK, min(last * BLOCK, self._sealed_size - _TRAILER)))
        blocks = []
        for at in range(0, len(data), BLOCK):
            block = cipher.decrypt(_nonce(first + at // BLOCK), data[at : at + BLOCK], path)
            if block is None:
                return None
            blocks.append(block)
        if blocks:
            blocks[-1] = blocks[-1][: end - (last - 1) * _PLAIN]
            blocks[0] = blocks[0][start - first * _PLAIN :]
        return b"".join(blocks)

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
