"""Accounts: separate tenants of one lake.

Each account but the default one is a lake inside the lake, with its own folder, catalog, versions,
write lock and encryption keys. So no statement has to keep accounts apart: it has no way to name
anything in another one. The default account's catalog lists the others. If the lake is encrypted,
that list also has each account's *secret*: its root key, encrypted with the lake's root key.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from skipstone.catalog.admin import accounts
from skipstone.catalog.admin.accounts import DEFAULT, Account
from skipstone.catalog.db.connection import CatalogConnection
from skipstone.common.identifiers import DEFAULT_ACCOUNT, fold_case, new_id
from skipstone.errors import OperationalError, ProgrammingError, did_you_mean
from skipstone.store.backend.base import ACCOUNTS, MARKER
from skipstone.store.config import ConnectOptions, StorageContext
from skipstone.store.crypto.encryption import KEY_BYTES, EncryptionKey
from skipstone.table.lake import SharedLake


class Tenancy:
    """Lists, opens, creates and drops the accounts of a lake.

    Args:
        default: The open lake of the default account. The caller closes it.
    """

    def __init__(self, default: SharedLake) -> None:
        self.default = default
        self._database = default.catalog.database

    def all(self) -> dict[str, Account]:
        """Return every account, the default one included, by its case-folded name."""
        with self._database.connect() as connection:
            return {DEFAULT_ACCOUNT: DEFAULT, **accounts.read(connection)}

    def named(self, name: str) -> Account:
        """Return the account of this name, or raise ProgrammingError."""
        if (found := (known := self.all()).get(fold_case(name))) is None:
            hint = did_you_mean(name, (each.name for each in known.values()))
            raise ProgrammingError(f'Account "{name}" does not exist.{hint}')
        return found

    def open(self, account: Account) -> SharedLake:
        """Open an account's lake. The caller closes it, unless it is the default account's."""
        if account == DEFAULT:
            return self.default
        storage = self._storage(account)
        if storage.backend.read_marker() is None:  # opening would create it anew, and empty
            raise storage.backend.missing_file_error(MARKER)
        return SharedLake(storage, account, self._key(account))

    @contextmanager
    def opened(self, account: Account) -> Iterator[SharedLake]:
        """Open an account's lake for the length of a `with` block."""
        lake = self.open(account)
        try:
            yield lake
        finally:
            if lake is not self.default:
                lake.close()

    def create(self, name: str) -> bool:
        """Create an account, and return False if the name is taken.

        Its lake is made first and listed last, so that a listed account is never half made.
        """

        def add_to_list(connection: CatalogConnection) -> bool:
            if is_new := fold_case(name) not in accounts.read(connection):
                # The account's secret was encrypted with the lake's root key. Check under the write
                # lock that this key has not been replaced, or nobody could decrypt the secret.
                if keyring:
                    keyring.check_root(connection)
                accounts.put(connection, account)
            return is_new

        if fold_case(name) in self.all():
            return False
        account, keyring = Account(new_id(), name), self._database.keyring
        if keyring:
            account = account.with_secret(os.urandom(KEY_BYTES), keyring.root)
        lake = SharedLake(self._storage(account), account, self._key(account))
        with closing(lake.catalog):
            if not (is_created := self._database.write(add_to_list)):
                _destroy(lake)
        return is_created

    def drop(self, lake: SharedLake) -> None:
        """Remove an account from the list, and then delete its catalog and its files."""
        self._database.write(lambda connection: accounts.remove(connection, lake.account))
        _destroy(lake)

    def _storage(self, account: Account) -> StorageContext:
        storage = self.default.storage
        url = storage.options.catalog and account.catalog_url(storage.options.catalog)
        location = storage.backend.display_path(f"{ACCOUNTS}/{account.id}")
        return StorageContext(replace(storage.options, location=location, catalog=url))

    def _key(self, account: Account) -> EncryptionKey | None:
        """Return the account's root encryption key, or None if the lake is not encrypted."""
        keyring = self._database.keyring
        return EncryptionKey("", account.secret(keyring.root)) if keyring else None


@contextmanager
def open_tenancy(options: ConnectOptions) -> Iterator[Tenancy]:
    """Open the default account for the length of a `with` block, to manage the others."""
    default = SharedLake(StorageContext(options))
    with closing(default.catalog):
        yield Tenancy(default)


def open_account(options: ConnectOptions, account: str) -> SharedLake:
    """Open an account other than the default one. Never create a lake to do so."""
    if (place := StorageContext(options).backend).read_marker() is None:
        raise OperationalError(f'There is no lake at "{place.name}".')
    with open_tenancy(options) as tenancy:
        return tenancy.open(tenancy.named(account))


def _destroy(lake: SharedLake) -> None:
    lake.cache_thread.close()
    lake.scan_cache.destroy()
    lake.catalog.database.destroy()
    lake.storage.backend.destroy()
