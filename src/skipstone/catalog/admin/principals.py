"""An account's users, roles and grants. They are in no version, so a change holds at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import sqlalchemy as sa

from skipstone.catalog.db.connection import CatalogConnection, parameter
from skipstone.catalog.db.database import Database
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
    """Changes to a `roster`, which is the latest."""

    def __init__(self, connection: CatalogConnection) -> None:
        self.acl = _read(connection)
        self._connection = connection

    def put(self, principal: Principal) -> None:
        self._connection.write(_REMOVE, [{"id": principal.id}])
        self._connection.write(_ADD, [_PRINCIPAL.write(principal)])

    def drop(self, principal: Principal) -> None:
        for statement in (_REMOVE, _REVOKE_ALL):
            self._connection.write(statement, [{"id": principal.id}])

    def grant(self, grants: Iterable[Grant]) -> None:
        """From the latest version on. One that is held already keeps its earlier version."""
        version, wanted = self._connection.value(_VERSION), set(grants)
        grantees = {each.grantee_id for each in wanted}
        held = {each._replace(since=0) for id_ in grantees for each in self.acl.grants_to(id_)}
        records = [_GRANT_FORMAT.write(each._replace(since=version)) for each in wanted - held]
        self._connection.write(_GRANT, records)

    def revoke(self, grants: Iterable[Grant]) -> None:
        self._connection.write(_REVOKE, list(map(_GRANT_FORMAT.write, set(grants))))


class PrincipalStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._known = AccessControlList()

    def latest(self) -> AccessControlList:
        """The same object, until something changes."""
        known = self._known
        with self._database.connect() as connection:
            if connection.poll(_CHANGES) == known.changes:
                return known
        known = self._known = self._database.read(_read)
        return known

    def amend(self, change: Callable[[PrincipalEditor], None]) -> None:
        def work(connection: CatalogConnection) -> None:
            change(PrincipalEditor(connection))
            connection.write(_NOTE_CHANGE, [{"stamp": new_stamp()}])

        self._database.write(work)


def _read(connection: CatalogConnection) -> AccessControlList:
    [state], people, granted = connection.run_together(_ALL)
    return AccessControlList(
        state["roster_changes"],
        [_PRINCIPAL.read(row) for row in people],
        [_GRANT_FORMAT.read(row) for row in granted],
    )
