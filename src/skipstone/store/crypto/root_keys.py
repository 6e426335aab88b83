"""Loads a lake's root key, from a key file or from AWS KMS, and creates key files.

The root key is the one encryption key that the user holds. All others are stored encrypted, under
the root key or under one another.
"""

from __future__ import annotations

import base64
import binascii
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from skipstone.errors import AccessError, OperationalError, ProgrammingError, require
from skipstone.store.backend.disk import sync, translating_os_errors
from skipstone.store.backend.s3_client import check_credentials
from skipstone.store.crypto.encryption import KEY_BYTES, EncryptionKey
from skipstone.store.protected_paths import checked_destination, protect_file

_FILE, _KMS = "file:", "aws-kms:"
_MAX_FILE_BYTES = 1024
_WRONG_KEY_CODES = ("IncorrectKeyException", "InvalidCiphertextException")


class RootKey(Protocol):
    """The top of a lake's hierarchy of keys. It encrypts nothing but the keys of accounts."""

    def encrypt(self, data: bytes, context: str) -> bytes: ...

    def decrypt(self, encrypted: bytes, context: str) -> bytes | None:
        """Return the plaintext, or None if another key encrypted it."""


def root_key(text: object, settings: Mapping[str, str]) -> RootKey:
    """Return the root key that "file:PATH" or "aws-kms:KEY_ID" names.

    An error about the form of `text` does not show it, since it might be a secret itself.

    Args:
        settings: The S3 client's settings, from which KMS takes its credentials and region.
    """
    require("crypto")
    if isinstance(text, str) and text.startswith(_FILE):
        return _read_key_file(Path(text.removeprefix(_FILE)).expanduser())
    if isinstance(text, str) and text.startswith(_KMS):
        return _Kms(text.removeprefix(_KMS), settings)
    raise ProgrammingError(
        f'A key is "{_FILE}PATH" or "{_KMS}KEY_ID". `skipstone keygen PATH` makes a key file.'
    )


def write_key_file(path: Path) -> None:
    """Create a file with a new random key, for its owner alone. Never overwrite a file."""
    path = Path(checked_destination(str(path), only_adds=True))
    with translating_os_errors("create the key file", path):
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(base64.b64encode(os.urandom(KEY_BYTES)) + b"\n")
        sync(path)
        sync(path.absolute().parent)


def _read_key_file(path: Path) -> EncryptionKey:
    with translating_os_errors("read the key file", path), path.open("rb") as file:
        text = file.read(_MAX_FILE_BYTES)
    try:
        secret = base64.b64decode(text.removeprefix(b"\xef\xbb\xbf").strip(), validate=True)
    except binascii.Error:
        secret = b""
    if len(secret) != KEY_BYTES:
        raise AccessError(f'"{path}" is not a key file. `skipstone keygen PATH` makes one.')
    protect_file(path)
    return EncryptionKey("", secret)


class _Kms:
    """A root key that stays in AWS KMS, so that each use of it is a request."""

    def __init__(self, key_id: str, settings: Mapping[str, str]) -> None:
        self._key_id, self._settings = key_id, settings

    def encrypt(self, data: bytes, context: str) -> bytes:
        return bytes(self._call("encrypt", context, Plaintext=data)["CiphertextBlob"])

    def decrypt(self, encrypted: bytes, context: str) -> bytes | None:
        plaintext: bytes | None = self._call("decrypt", context, CiphertextBlob=encrypted).get(
            "Plaintext"
        )
        return plaintext

    def _call(self, operation: str, context: str, **arguments: bytes) -> dict[str, Any]:
        client = self._client
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            call, encryption_context = getattr(client, operation), {"skipstone": context}
            return dict(call(KeyId=self._key_id, EncryptionContext=encryption_context, **arguments))
        except ClientError as error:
            code = error.response.get("Error", {}).get("Code")
            if operation == "decrypt" and code in _WRONG_KEY_CODES:
                return {}
            raise AccessError(f'KMS refuses to use the key "{self._key_id}" ({code}).') from None
        except BotoCoreError as error:
            raise OperationalError(f"Cannot use KMS ({type(error).__name__}).") from None

    @cached_property
    def _client(self) -> Any:
        """The KMS client. It ignores S3's endpoint, but boto3 itself honours AWS_ENDPOINT_URL."""
        import boto3
        from botocore.config import Config

        settings, parts = self._settings, self._key_id.split(":")
        check_credentials(settings)
        # A key's ARN, arn:aws:kms:REGION:ACCOUNT:key/ID, names its region.
        return boto3.session.Session().client(
            "kms",
            region_name=parts[3] if len(parts) > 5 else settings.get("region", "us-east-1"),
            endpoint_url=settings.get("kms_endpoint"),
            config=Config(retries={"mode": "standard", "max_attempts": 5}, connect_timeout=5),
            **{
                f"aws_{name}": settings.get(name)
                for name in ("access_key_id", "secret_access_key", "session_token")
            },
        )
