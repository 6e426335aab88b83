"""Libraries that only an extra installs."""

from importlib.util import find_spec

from skipstone.errors import NotSupportedError

_LIBRARIES = {"delta": "deltalake", "iceberg": "pyiceberg"}


def require(extra: str) -> None:
    if find_spec(_LIBRARIES[extra]) is None:
        raise NotSupportedError(f"This needs the extra {extra}: pip install 'skipstone[{extra}]'")
