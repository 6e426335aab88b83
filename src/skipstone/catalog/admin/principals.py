"""Stores an account's *principals* (its users and roles), and the grants to them.

They are not versioned, so changes apply at once. Each change puts a new random number in the column
`roster_changes`, from which every connection learns that its cached list is out of date.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import sqlalchemy as sa

from skipstone.catalog.db.connection import CatalogConnection, parameter
from skipstone.catalog.db.database import Database
from skipstone.catalog.db.row_checksums import with_checksum
from skipstone.catalog.db.schema import commits, grants, lake, new_stamp, principals
from skipstone.common.record_format import RecordFormat
from skipstone.model.state.privileges import AccessControlList, Grant, Principal

_PRINCIPAL = RecordFormat(Principal, "id", "name", "password_hash")
_GRANT_FORMAT = RecordFormat(Grant, "grantee_id", "privilege", "object_id", "since")

_CHANGES = sa.select(lake.c.roster_changes)
_ALL = [_CHANGES, sa.select(principals), sa.select(grants)]
_NOTE_CHANGE = sa.update(lake).values(roster_changes=parameter("stamp"))
_VERSION = sa.select(sa.func.max(commits.c.version))
_ADD = sa.insert(principals)
_REMOVE = sa.delete(principals).where(principals.c.id == parameter("id"))
_GRANT = sa.insert(grants)
_REVOKE = sa.delete(grants).where(*(each == parameter(each.name) for each in grants.primary_key))
_REVOKE_ALL = sa.delete(grants).where(
    (grants.c.grantee_id == parameter("id")) | (grants.c.object_id == parameter("id"))
)


class PrincipalEditor:
    """Changes users, roles and grants within one write transaction of the catalog.

    Attributes:
        acl: The access control list as the transaction began, without this editor's changes.
    """

    def __init__(self, connection: CatalogConnection) -> None:
        self.acl = _read(connection)
        self._connection = connection

    def put(self, principal: Principal) -> None:
        self._connection.write(_REMOVE, [{"id": principal.id}])
        self._connection.write(_ADD, [with_checksum(principals, _PRINCIPAL.write(principal))])

    def drop(self, principal: Principal) -> None:
        """Delete a user or a role, with the grants to it and, for a role, the grants of it."""
        for statement in (_REMOVE, _REVOKE_ALL):
            self._connection.write(statement, [{"id": principal.id}])

    def grant(self, granted: Iterable[Grant]) -> None:
        """Store grants, with the latest version as `since`. Leave those that exist as they are."""
        version, wanted = self._connection.value(_VERSION), set(granted)
        grantees = {each.grantee_id for each in wanted}
        held = {each._replace(since=0) for id_ in grantees for each in self.acl.grants_to(id_)}
        records = [_GRANT_FORMAT.write(each._replace(since=version)) for each in wanted - held]
        self._connection.write(_GRANT, [with_checksum(grants, each) for each in records])

    def revoke(self, grants: Iterable[Grant]) -> None:
        self._connection.write(_REVOKE, list(map(_GRANT_FORMAT.write, set(grants))))


class PrincipalStore:
    """Reads and caches an account's access control list, and runs changes to it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._known = AccessControlList()

    def latest(self) -> AccessControlList:
        """Return the current list. It is the same object until something changes."""
        known = self._known
        with self._database.connect() as connection:
            if connection.poll(_CHANGES) == known.changes:
                return known
        known = self._known = self._database.read(_read)
        return known

    def edit(self, change: Callable[[PrincipalEditor], None]) -> None:
        """Call `change` in a write transaction, and make all connections reload the list."""

        def work(connection: CatalogConnection) -> None:
            change(PrincipalEditor(connection))
            connection.write(_NOTE_CHANGE, [{"stamp": new_stamp()}])

        self._database.write(work)


def _read(connection: CatalogConnection) -> AccessControlList:
    [state], principal_rows, grant_rows = connection.run_together(_ALL)
    return AccessControlList(
        state["roster_changes"],
        [_PRINCIPAL.read(row) for row in principal_rows],
        [_GRANT_FORMAT.read(row) for row in grant_rows],
    )
