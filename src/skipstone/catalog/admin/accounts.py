"""Stores the list of a lake's accounts: its tenants, each with its own folder and catalog.

The list is in the catalog of the default account, which is not itself listed.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from skipstone.catalog.db.connection import CatalogConnection, parameter
from skipstone.catalog.db.schema import accounts
from skipstone.common.identifiers import DEFAULT_ACCOUNT, fold_case
from skipstone.common.record_format import RecordFormat
from skipstone.errors import AccessError
from skipstone.store.crypto.root_keys import RootKey

_ALL = sa.select(accounts).order_by(accounts.c.name)
_ADD = sa.insert(accounts)
_REMOVE = sa.delete(accounts).where(accounts.c.id == parameter("id"))


class Account(NamedTuple):
    """A tenant of a lake, with a folder and a catalog of its own.

    Attributes:
        wrapped: In an encrypted lake, the account's secret, encrypted by the lake's root key.
    """

    id: str
    name: str
    wrapped: bytes | None = None

    def with_secret(self, secret: bytes, root: RootKey) -> Account:
        return self._replace(wrapped=root.encrypt(secret, f"account {self.id}"))

    def secret(self, root: RootKey) -> bytes:
        """Return the account's secret, which serves as the root key of its own catalog."""
        if (secret := root.decrypt(self.wrapped or b"", f"account {self.id}")) is None:
            raise AccessError("The key is not this lake's root key, or is that no longer.")
        return secret

    def catalog_url(self, lake_catalog_url: str) -> str:
        """Return the URL of the account's catalog: a SQLite file or a schema beside the lake's."""
        url = sa.make_url(lake_catalog_url)
        if url.get_backend_name() == "sqlite":
            path = Path(url.database or "")
            url = url.set(database=str(path.with_stem(f"{path.stem}-{self.id}")))
        else:
            url = url.update_query_dict({"schema": f"skipstone_{self.id}"})
        return url.render_as_string(hide_password=False)


_FORMAT = RecordFormat(Account, "id", "name", "wrapped")
DEFAULT = Account("", DEFAULT_ACCOUNT)
"""The default account. It alone has an empty id."""


def read(connection: CatalogConnection) -> dict[str, Account]:
    """Return all accounts but the default one, by case-folded name."""
    return {fold_case(row["name"]): _FORMAT.read(row) for row in connection.run(_ALL)}


def put(connection: CatalogConnection, account: Account) -> None:
    remove(connection, account)
    connection.write(_ADD, [_FORMAT.write(account)])


def remove(connection: CatalogConnection, account: Account) -> None:
    connection.write(_REMOVE, [{"id": account.id}])
