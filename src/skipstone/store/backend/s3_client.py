"""A thin wrapper of obstore's S3 client. Its errors become Skipstone's, and show no secret."""

from __future__ import annotations

import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple, TypeVar

from skipstone.errors import AccessError, Error, OperationalError, ProgrammingError, require
from skipstone.store.forks import ForkUnsafe

T = TypeVar("T")

SCHEME = "s3://"

_PART_BYTES = 8 << 20  # S3 takes up to 10,000 parts, of at least 5 MiB
_MAX_PARTS = 9000
_CONCURRENT_PARTS = 4
_OBSTORE = ForkUnsafe("The client for S3")
_LISTING_ATTEMPTS = 5  # obstore does not retry a listing whose answer breaks off
_ATTEMPTS = 2  # obstore tries each request again, but not an upload that has failed in a part
_RETRIES: Any = {
    "max_retries": 7,
    "retry_timeout": timedelta(seconds=60),
    "backoff": {
        "init_backoff": timedelta(milliseconds=50), "max_backoff": timedelta(seconds=3), "base": 3,
    },
}  # fmt: skip
_ALIASES = {
    "endpoint_url": "endpoint", "endpoint_url_s3": "endpoint", "default_region": "region",
    "key": "access_key_id", "secret": "secret_access_key", "token": "session_token",
}  # fmt: skip
_ENVIRONMENT_OPTIONS = (
    "access_key_id", "secret_access_key", "session_token", "default_region", "region", "endpoint",
    "endpoint_url", "endpoint_url_s3",
)  # fmt: skip
_HTTP_CLIENT_OPTIONS = frozenset({
    "allow_http", "allow_invalid_certificates", "connect_timeout", "timeout", "read_timeout",
    "proxy_url", "proxy_ca_certificate", "proxy_excludes", "root_certificate", "user_agent",
})  # fmt: skip
_OTHER_CREDENTIALS = (
    "skip_signature", "web_identity_token_file", "container_credentials_relative_uri",
    "container_credentials_full_uri",
)  # fmt: skip
_URL = re.compile(r"s3://([A-Za-z0-9][A-Za-z0-9._-]*)(?:/(.*))?", re.DOTALL)
_STATUS = re.compile(r"status code: ([0-9]{3}[A-Za-z ]*)")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_NETWORK_FAILURE = re.compile(
    "Connection refused|Connection reset|timed out|dns error|certificate", re.I
)


class FileInfo(NamedTuple):
    """The path, size and times of a local file or an S3 object.

    Attributes:
        modified: The modification time in nanoseconds. It differs once the file has been replaced,
            unless a program has set it back on a disk. For S3, the part below a second is a digest
            of the ETag.
        changed: The inode's change time, which no program can set; 0 where it is unknown.
    """

    path: str
    size: int
    modified: int
    changed: int = 0


class NotFoundError(OperationalError):
    """The bucket has no such object."""


class RangeNotSatisfiableError(OperationalError):
    """The requested range lies beyond the object's end (HTTP 416)."""


def client_settings(options: Mapping[str, object]) -> dict[str, str]:
    """Return obstore's settings, from `storage_options` and else from the AWS_* variables."""
    short = {str(name).lower().removeprefix("aws_"): value for name, value in options.items()}
    given = {_ALIASES.get(name, name): str(v) for name, v in short.items() if v is not None}
    found = {
        _ALIASES.get(name, name): value
        for name in _ENVIRONMENT_OPTIONS
        if (value := os.environ.get(f"AWS_{name.upper()}"))
    }
    if "access_key_id" in given:  # the environment's token belongs to another access key
        found["session_token"] = ""
    found |= given
    if found.get("endpoint", "").startswith("http://"):
        found.setdefault("allow_http", "true")
    return {name: value for name, value in found.items() if value}


def check_credentials(settings: Mapping[str, str]) -> None:
    """Raise AccessError if there are no credentials, and no way to get any.

    With none given, a client asks the machine's metadata service, unless that has been forbidden.
    """
    has_other = any(n in settings or os.environ.get(f"AWS_{n.upper()}") for n in _OTHER_CREDENTIALS)
    may_ask = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true"
    if not ("access_key_id" in settings or has_other or may_ask):
        raise AccessError(
            "There are no credentials for AWS. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or give them in storage_options."
        )


def split_url(url: str) -> tuple[str, str]:
    """Return the bucket and the object key of an s3:// URL."""
    if not (match := _URL.fullmatch(url)):  # the error omits the URL, which may hold a password
        raise ProgrammingError("A location in S3 is s3://bucket/path, with no credentials in it.")
    return match[1], (match[2] or "").rstrip("/")


class S3Client:
    """Makes requests to S3, for objects in any bucket. Its methods take whole s3:// URLs.

    Attributes:
        traffic: Counts the "requests" and the "bytes" read, without obstore's own retries.
    """

    def __init__(self, options: Mapping[str, object]) -> None:
        self.settings = client_settings(options)
        self.traffic = Counter[str]()
        self._client = cache(lambda bucket, settings=self.settings: _client(bucket, settings))

    def head(self, url: str) -> FileInfo | None:
        try:
            return _file_info(url, self._call("read", url, lambda client, key: client.head(key)))
        except NotFoundError:
            return None

    def get(self, url: str, start: int = 0, end: int | None = None) -> tuple[bytes, FileInfo]:
        """Return an object's bytes, and its size and time. `start` counts only with an `end`."""

        def get(client: Any, key: str) -> tuple[bytes, FileInfo]:
            result = client.get(key, options=None if end is None else {"range": (start, end)})
            info = _file_info(url, result.meta)
            return bytes(result.bytes()), info

        data, info = self._call("read", url, get)
        self.traffic["bytes"] += len(data)
        return data, info

    def put(self, url: str, size: int, chunks: Iterable[bytes]) -> None:
        """Upload an object, in parts if it is large. A retry iterates `chunks` again."""

        def put(client: Any, key: str) -> None:
            part = max(_PART_BYTES, size // _MAX_PARTS)
            body = b"".join(chunks) if size <= part else _from_a_thread(chunks)
            client.put(
                key, body, use_multipart=size > part, chunk_size=part,
                max_concurrency=_CONCURRENT_PARTS,
            )  # fmt: skip

        self._call("write", url, put)

    def put_if_absent(self, url: str, data: bytes) -> None:
        """Upload an object, unless one of that name exists."""
        from obstore.exceptions import AlreadyExistsError

        def put(client: Any, key: str) -> None:
            with suppress(AlreadyExistsError):
                client.put(key, data, mode="create")

        self._call("write", url, put)

    def walk(self, url: str, after: str | None = None) -> list[FileInfo]:
        """Return the objects under a folder, sorted; only those `after` a URL, if one is given."""

        def walk(client: Any, key: str) -> list[Any]:
            found: list[Any] = client.list(
                key or None, offset=after and split_url(after)[1]
            ).collect()
            return found

        prefix = f"{SCHEME}{split_url(url)[0]}/"
        return sorted(
            _file_info(prefix + each["path"], each) for each in self._call("list", url, walk)
        )

    def list_names(self, url: str) -> list[str]:
        """Return the sorted names of the objects and folders that are directly in a folder."""
        found = self._call("list", url, lambda client, key: client.list_with_delimiter(key or None))
        paths = [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
        return sorted(path.rpartition("/")[2] for path in paths if path != split_url(url)[1])

    def delete(self, urls: Collection[str]) -> None:
        """Delete objects, which must be in one bucket. obstore sends a thousand at a time."""
        if urls:
            keys = [split_url(url)[1] for url in urls]
            self._call("delete", next(iter(urls)), lambda client, _: client.delete(keys))

    def _call(self, action: str, url: str, request: Callable[[Any, str], T]) -> T:
        """Make a request, and retry a transient failure. `action` is the verb for its errors."""
        bucket, key = split_url(url)
        client = self._client(bucket)
        for attempts_left in reversed(range(_LISTING_ATTEMPTS if action == "list" else _ATTEMPTS)):
            self.traffic["requests"] += 1
            try:
                return request(client, key)
            except Error:
                raise
            except Exception as error:  # obstore's errors have no common base class
                failure, is_transient = _translate_error(action, url, error, self.settings)
                if not (attempts_left and is_transient):
                    raise failure from None
        raise AssertionError


def _client(bucket: str, settings: Mapping[str, str]) -> Any:
    require("s3")
    _OBSTORE.use()
    from obstore.store import S3Store

    check_credentials(settings)
    client: Any = {name: settings[name] for name in _HTTP_CLIENT_OPTIONS & settings.keys()}
    config: Any = {
        name: value for name, value in settings.items() if name not in (*client, "kms_endpoint")
    }
    try:
        return S3Store(bucket, config=config, client_options=client, retry_config=_RETRIES)
    except Exception as error:
        unknown = re.search(r"Configuration key: '([\w.]+)' is not (valid|known)", str(error))
        cause = f'has no "{unknown[1]}"' if unknown else "is incomplete, or has a wrong value"
        raise ProgrammingError(f"storage_options {cause}.") from None


def _from_a_thread(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the chunks, but produce each in another thread.

    Producing a chunk may take a request to S3, which obstore forbids in the thread that it calls.
    """
    with ThreadPoolExecutor(1) as pool:
        source = iter(chunks)
        while (chunk := pool.submit(next, source, None).result()) is not None:
            yield chunk


def _file_info(url: str, meta: Any) -> FileInfo:
    """Convert obstore's metadata. The time is in whole seconds, plus a digest of the ETag."""
    digest = zlib.crc32((meta["e_tag"] or "").strip('"').encode()) % 10**9
    return FileInfo(url, meta["size"], int(meta["last_modified"].timestamp()) * 10**9 + digest)


def _translate_error(
    action: str, url: str, error: Exception, settings: Mapping[str, str]
) -> tuple[Error, bool]:
    """Return Skipstone's error for one of obstore's, and whether a retry may succeed.

    S3's own text is left out, since it can quote an access key or a token.
    """
    text, start = str(error), f'Cannot {action} "{url}"'
    status, code = (match[1].strip() if (match := p.search(text)) else "" for p in (_STATUS, _CODE))
    if code == "NoSuchBucket":
        return OperationalError(f"{start}: there is no such bucket."), False
    if code != "NoSuchUpload" and (isinstance(error, FileNotFoundError) or status[:3] == "404"):
        return NotFoundError(f"{start}: there is no such object."), False
    if status[:3] in ("401", "403") or code in ("ExpiredToken", "InvalidToken"):
        return AccessError(f"{start}: S3 refuses the credentials ({code or status})."), False
    if "region" in text.lower() and ("redirect" in text.lower() or code):
        return OperationalError(f"{start}: the bucket is in another region. Set AWS_REGION."), False
    if "latest/api/token" in text:
        return AccessError(f"{start}: there are no credentials. Set AWS_ACCESS_KEY_ID."), False
    if status:
        kind = RangeNotSatisfiableError if status[:3] == "416" else OperationalError
        # The comparison of texts picks the statuses 5xx as transient.
        return kind(f"{start}: S3 answers {status} {code}".strip() + "."), status >= "5"
    if "parse path" in text.lower() or "InvalidPath" in type(error).__name__:
        return OperationalError(
            f'{start}: a key has an empty part, "..", or a control code.'
        ), False
    cause = match[0] if (match := _NETWORK_FAILURE.search(text)) else "the connection broke off"
    endpoint = re.sub("//[^/]*@", "//", settings.get("endpoint", "S3"))
    return OperationalError(f"{start}: {endpoint} cannot be reached ({cause})."), match is None
