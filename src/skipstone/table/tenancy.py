"""Each account but the default one is a lake inside the lake.

It has its own folder, catalog, versions, write lock and keys. So no statement has to keep accounts
apart: it cannot name anything of another.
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
    """`default` is the lake of the default account."""

    def __init__(self, default: SharedLake) -> None:
        self.default = default
        self._database = default.catalog.database

    def all(self) -> dict[str, Account]:
        """By their folded names."""
        with self._database.connect() as connection:
            return {DEFAULT_ACCOUNT: DEFAULT, **accounts.read(connection)}

    def named(self, name: str) -> Account:
        if (found := (known := self.all()).get(fold_case(name))) is None:
            hint = did_you_mean(name, (each.name for each in known.values()))
            raise ProgrammingError(f'Account "{name}" does not exist.{hint}')
        return found

    def open(self, account: Account) -> SharedLake:
        if account == DEFAULT:
            return self.default
        storage = self._storage(account)
        if storage.place.identity() is None:  # it must not come back empty
            raise storage.place.missing(MARKER)
        return SharedLake(storage, account, self._key(account))

    @contextmanager
    def visiting(self, account: Account) -> Iterator[SharedLake]:
        lake = self.open(account)
        try:
            yield lake
        finally:
            if lake is not self.default:
                lake.catalog.close()

    def create(self, name: str) -> bool:
        """False if the name is taken. It is listed last, so that no account is ever half made."""

        def enlist(connection: CatalogConnection) -> bool:
            if is_new := fold_case(name) not in accounts.read(connection):
                if keyring:  # under the lock, so that a root which has been replaced wraps nothing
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
            if not (is_created := self._database.write(enlist)):
                _destroy(lake)
        return is_created

    def drop(self, lake: SharedLake) -> None:
        self._database.write(lambda connection: accounts.remove(connection, lake.account))
        _destroy(lake)

    def _storage(self, account: Account) -> StorageContext:
        storage = self.default.storage
        url = storage.settings.catalog and account.catalog_url(storage.settings.catalog)
        location = storage.place.show(f"{ACCOUNTS}/{account.id}")
        return StorageContext(replace(storage.settings, location=location, catalog=url))

    def _key(self, account: Account) -> EncryptionKey | None:
        keyring = self._database.keyring
        return EncryptionKey("", account.secret(keyring.root)) if keyring else None


@contextmanager
def tenancy_of(settings: ConnectOptions) -> Iterator[Tenancy]:
    default = SharedLake(StorageContext(settings))
    with closing(default.catalog):
        yield Tenancy(default)


def open_account(settings: ConnectOptions, account: str) -> SharedLake:
    """Another than the default one."""
    if (place := StorageContext(settings).place).identity() is None:
        raise OperationalError(f'There is no lake at "{place.name}".')
    with tenancy_of(settings) as tenancy:
        return tenancy.open(tenancy.named(account))


def _destroy(lake: SharedLake) -> None:
    lake.catalog.database.destroy()
    lake.storage.place.destroy()
