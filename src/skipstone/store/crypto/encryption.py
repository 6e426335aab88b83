"""Encrypts files page by page with AES-GCM, so that any range can be read on its own.

    page 0 | page 1 | ... | trailer: the table key's id, and the file's own key wrapped by that

Each file has a random key of its own, which its table's key *wraps* (encrypts). Each page is bound
to the file key and to the page's number, and the file key to the lake, the path and the size. So a
file that is changed, truncated or swapped fails to decrypt. docs/internals/storage-format.md has
the details.

The module also has `EncryptionKey`, which encrypts small values such as the catalog's rows.
"""

from __future__ import annotations

import hmac
import io
import os
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from skipstone.errors import CorruptionError
from skipstone.store.backend.base import StorageBackend
from skipstone.store.backend.disk_cache import PAGE_BYTES
from skipstone.store.backend.file_handles import Readable

KEY_BYTES = 32

_NONCE, _TAG, _ID = 12, 16, 16  # sizes in bytes
ENCRYPTED_PAGE_BYTES = PAGE_BYTES + _TAG
_MAGIC = b"SKE1"
_TRAILER = _ID + _NONCE + KEY_BYTES + _TAG + len(_MAGIC)
_PAGES_PER_CHUNK = 128
_ATTEMPTS = 3


class Cipher:
    """AES-256-GCM under one secret. `context` is the associated data, which is authenticated."""

    def __init__(self, secret: bytes) -> None:
        from cryptography.exceptions import InvalidTag  # optional, and slow to import
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._cipher, self._failures = AESGCM(secret), (InvalidTag, ValueError)
        self.encrypt: Callable[[bytes, Any, bytes], bytes] = self._cipher.encrypt

    def decrypt(self, nonce: bytes, data: bytes | memoryview, context: bytes) -> bytes | None:
        """Return the plaintext, or None if the data fails authentication."""
        try:
            return self._cipher.decrypt(nonce, data, context)
        except self._failures:
            return None

    def decrypt_into(
        self, nonce: bytes, data: memoryview, context: bytes, output: memoryview
    ) -> bool:
        """Decrypt into a buffer of the plaintext's size. Return False if authentication fails."""
        try:
            self._cipher.decrypt_into(nonce, data, context, output)
        except self._failures:
            return False
        return True


class EncryptionKey:
    """A secret with its id. It encrypts small values, such as other keys and catalog rows."""

    def __init__(self, id_: str, secret: bytes) -> None:
        self.id, self.secret = id_, secret
        self._cipher, self._digest_key = Cipher(secret), hmac.digest(secret, b"names", "sha256")

    def keyed_digest(self, data: bytes) -> str:
        """Return a keyed digest, against which only a holder of the key can check a guess."""
        return hmac.digest(self._digest_key, data, "sha256").hex()

    def encrypt(self, data: bytes, context: str) -> bytes:
        """Return a random nonce and the ciphertext. Decrypting it takes the same `context`."""
        return (nonce := os.urandom(_NONCE)) + self._cipher.encrypt(nonce, data, context.encode())

    def decrypt(self, encrypted: bytes, context: str) -> bytes | None:
        """Return the plaintext, or None unless this key encrypted these bytes for this context."""
        return self._cipher.decrypt(encrypted[:_NONCE], encrypted[_NONCE:], context.encode())


class KeyProvider(Protocol):
    """Looks up the table keys of one lake, which wrap the keys of its files."""

    lake_id: str

    def active(self, owner_id: str) -> EncryptionKey:
        """Return the key for a table's new files."""

    def find(self, key_id: str) -> EncryptionKey | None:
        """Return the key with this id, active or retired, or None if there is none."""


def encrypted_size(size: int) -> int:
    """Return a file's size once encrypted: 16 more bytes for each page, and an 80-byte trailer."""
    return size + -(-size // PAGE_BYTES) * _TAG + _TRAILER


def plaintext_size(encrypted: int) -> int:
    """Return the size of an encrypted file's plaintext. It is the inverse of `encrypted_size`."""
    return max(0, encrypted - _TRAILER - -(-(encrypted - _TRAILER) // ENCRYPTED_PAGE_BYTES) * _TAG)


class EncryptingStream:
    """The chunks of a file's ciphertext, under a new file key. Iterating again repeats them.

    Args:
        key: The table key that wraps the file key.
        before_trailer: Is called before the last chunk, and may raise to abort the write.
    """

    def __init__(
        self,
        source: Readable,
        path: str,
        key: EncryptionKey,
        lake_id: str,
        before_trailer: Callable[[], None] = lambda: None,
    ) -> None:
        self.size, self._before_trailer = encrypted_size(source.size), before_trailer
        self._source, self._path = source, path.encode()
        self._cipher = Cipher(secret := os.urandom(KEY_BYTES))
        wrapped = key.encrypt(secret, _context(lake_id, path, source.size))
        self._trailer = bytes.fromhex(key.id) + wrapped + _MAGIC

    def __iter__(self) -> Iterator[bytes]:
        size, step = self._source.size, PAGE_BYTES * _PAGES_PER_CHUNK
        for start in range(0, size, step):
            data = memoryview(self._source.read(start, min(size, start + step)))
            yield b"".join(
                self._cipher.encrypt(
                    _nonce((start + at) // PAGE_BYTES), data[at : at + PAGE_BYTES], self._path
                )
                for at in range(0, len(data), PAGE_BYTES)
            )
        self._before_trailer()
        yield self._trailer


class DecryptingReader:
    """Reads ranges of an encrypted file's plaintext, of which there are `size` bytes.

    REKEY may replace the file while it is being read. So a read that fails to decrypt drops the
    cached bytes and tries again, before it reports the file as damaged.
    """

    def __init__(
        self,
        backend: StorageBackend,
        path: str,
        size: int,
        keys: KeyProvider,
        bypass_cache: bool = False,
    ) -> None:
        self.size = size
        self._backend, self._path, self._keys = backend, path, keys
        self._bypass_cache = bypass_cache
        self._encrypted_size = encrypted_size(size)
        self._cipher: Cipher | None = None

    @property
    def key_id(self) -> str:
        """The id of the table key that wraps this file's key."""
        return self._trailer()[:_ID].hex()

    def read(self, start: int, end: int) -> bytes:
        for _ in range(_ATTEMPTS):
            self._cipher = cipher = self._cipher or self._unwrap_file_key()
            if cipher and (data := self._decrypt(cipher, start, end)) is not None:
                return data
            self._cipher = None
            self._backend.evict(self._path, self._encrypted_size)
        raise CorruptionError(
            f'The encrypted file "{self._backend.display_path(self._path)}" is damaged: '
            "it has been changed, or is another file."
        )

    def _decrypt(self, cipher: Cipher, start: int, end: int) -> bytes | None:
        """Return a range of the plaintext, or None if one of its pages fails authentication."""
        first, last, path = start // PAGE_BYTES, -(-end // PAGE_BYTES), self._path.encode()
        data = memoryview(
            self._read_ciphertext(
                first * ENCRYPTED_PAGE_BYTES,
                min(last * ENCRYPTED_PAGE_BYTES, self._encrypted_size - _TRAILER),
            )
        )
        plaintext = io.BytesIO(bytes(end - start))  # its getvalue() makes no copy
        with plaintext.getbuffer() as output:
            for number, at in enumerate(range(0, len(data), ENCRYPTED_PAGE_BYTES), first):
                encrypted, low = data[at : at + ENCRYPTED_PAGE_BYTES], number * PAGE_BYTES - start
                high = low + len(encrypted) - _TAG
                if low >= 0 and high <= len(output):
                    if not cipher.decrypt_into(_nonce(number), encrypted, path, output[low:high]):
                        return None
                elif (page := cipher.decrypt(_nonce(number), encrypted, path)) is not None:
                    output[max(low, 0) : high] = page[max(-low, 0) : len(output) - low]
                else:
                    return None
        return plaintext.getvalue()

    def _unwrap_file_key(self) -> Cipher | None:
        """Return the cipher for the file key in the trailer, or None if it cannot be unwrapped."""
        trailer = self._trailer()
        key = self._keys.find(trailer[:_ID].hex()) if trailer.endswith(_MAGIC) else None
        context = _context(self._keys.lake_id, self._path, self.size)
        secret = key and key.decrypt(trailer[_ID : -len(_MAGIC)], context)
        return Cipher(secret) if secret else None

    def _trailer(self) -> bytes:
        return self._read_ciphertext(self._encrypted_size - _TRAILER, self._encrypted_size)

    def _read_ciphertext(self, start: int, end: int) -> bytes:
        return self._backend.read(self._path, self._encrypted_size, start, end, self._bypass_cache)


def _nonce(page_number: int) -> bytes:
    """Return a page's nonce. The page number is enough, since no two files share a file key."""
    return page_number.to_bytes(_NONCE, "big")


def _context(lake_id: str, path: str, size: int) -> str:
    return f"{lake_id} {path} {size}"
