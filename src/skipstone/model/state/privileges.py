"""An account's users and roles, and what each of them may do. Nothing is allowed until granted.

A grant is on the id of a table, view, schema or warehouse, so it follows a renaming, and passes to
no clone or namesake. One on a schema or on the account holds for all that is ever in it.

SELECT reaches the versions from the time of its grant on. Through a role, that time is the latest
along the chain of grants, and of several chains the best counts. Owners and admins reach all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum
from math import inf
from typing import NamedTuple

from skipstone.common.identifiers import fold_case
from skipstone.model.schema.definitions import Relation, Schema
from skipstone.model.state.snapshot import Definitions

WHOLE_ACCOUNT = "account"
"""The id by which a grant names it."""


class Privilege(StrEnum):
    SELECT = "SELECT"
    INSERT = "INSERT"
    UPDATE = "UPDATE"
    DELETE = "DELETE"
    CREATE = "CREATE"
    USAGE = "USAGE"
    ROLE = "ROLE"


ON_ROWS = (Privilege.SELECT, Privilege.INSERT, Privilege.UPDATE, Privilege.DELETE)


class Principal(NamedTuple):
    """A user, or with no `password_hash` a role."""

    id: str
    name: str
    password_hash: str | None = None

    @property
    def kind(self) -> str:
        return "role" if self.password_hash is None else "user"


ADMIN = Principal("admin", "admin")
"""The role that every account has. It may do everything there."""


class Grant(NamedTuple):
    """`since` is the version that the lake had when it was made."""

    grantee_id: str
    privilege: str
    object_id: str
    since: int = 0


class AccessControlList:
    """All of an account's, after so many `changes`. Users and roles may be namesakes.

    If it has a `version`, its rights are those for reading that version of the lake.
    """

    def __init__(
        self,
        changes: int = -1,
        principals: Iterable[Principal] = (),
        grants: Iterable[Grant] = (),
        version: int | None = None,
    ) -> None:
        self.changes, self.version = changes, version
        self.by_id = {each.id: each for each in (ADMIN, *principals)}
        self.users = [each for each in self.by_id.values() if each.kind == "user"]
        self._by_name = {(each.kind, fold_case(each.name)): each for each in self.by_id.values()}
        self._privileges: dict[str, UserPrivileges] = {}
        self._grants: dict[str, list[Grant]] = defaultdict(list)
        self._last_granted = 0
        for grant in grants:
            self._grants[grant.grantee_id].append(grant)
            self._last_granted = max(self._last_granted, grant.since)

    def at(self, version: int) -> AccessControlList:
        """For a transaction that reads this version, which later grants of SELECT do not reach."""
        if version >= self._last_granted or version == self.version:
            return self
        grants = (grant for each in self._grants.values() for grant in each)
        return AccessControlList(self.changes, self.by_id.values(), grants, version)

    def find(self, kind: str, name: str) -> Principal | None:
        return self._by_name.get((kind, fold_case(name)))

    def grants_to(self, principal_id: str) -> list[Grant]:
        return self._grants.get(principal_id, [])

    def with_roles(self, principal_id: str) -> list[str]:
        """That id, and those of the roles that it has, directly or through other roles."""
        return list(self.roles_since(principal_id))

    def roles_since(self, principal_id: str) -> dict[str, int]:
        """For each id of `with_roles`, the version since which the principal has had that role."""
        found, pending = {principal_id: 0}, [principal_id]
        for id_ in pending:
            for grant in self.grants_to(id_):
                role, since = grant.object_id, max(found[id_], grant.since)
                if grant.privilege == Privilege.ROLE and since < found.get(role, inf):
                    found[role] = since
                    pending.append(role)
        return found

    def privileges_of(self, user_id: str) -> UserPrivileges:
        """One who has been dropped has none."""
        if (privileges := self._privileges.get(user_id)) is None:
            privileges = self._privileges[user_id] = UserPrivileges(self, user_id)
        return privileges


class UserPrivileges:
    """One user's. Whoever has created something owns it, and may do all with it but grant."""

    def __init__(self, acl: AccessControlList, user_id: str) -> None:
        roles = acl.roles_since(user_id)
        self.acl = acl
        self.user = acl.by_id.get(user_id) or Principal("", "")
        self.is_admin = ADMIN.id in roles
        self._held: dict[tuple[str, str], int] = {}
        for id_, role_since in roles.items():
            for grant in acl.grants_to(id_):
                key, since = (grant.privilege, grant.object_id), max(role_since, grant.since)
                is_too_late = acl.version is not None and since > acl.version
                if not (is_too_late and grant.privilege == Privilege.SELECT):
                    self._held[key] = min(since, self._held.get(key, since))

    def at(self, version: int) -> UserPrivileges:
        """The same user's, in a transaction that reads this version."""
        return self.acl.at(version).privileges_of(self.user.id)

    def holds(self, privilege: Privilege, object_id: str) -> bool:
        held = self._held
        return self.is_admin or (privilege, object_id) in held or (privilege, WHOLE_ACCOUNT) in held

    def owns(self, owned: Relation | Schema) -> bool:
        return self.is_admin or owned.creator_id == self.user.id

    def may(self, privilege: Privilege, relation: Relation, definitions: Definitions) -> bool:
        if self.owns(relation) or self.holds(privilege, relation.id):
            return True
        schema = definitions.schemas.get(fold_case(relation.schema))
        return schema is not None and self.holds(privilege, schema.id)

    def reads_since(self, relation: Relation, definitions: Definitions) -> int | None:
        """The first version of it that the user may read, or None without SELECT."""
        if self.owns(relation):
            return 0
        schema = definitions.schemas.get(fold_case(relation.schema))
        ids = [relation.id, WHOLE_ACCOUNT, *([schema.id] if schema else [])]
        keys = [(Privilege.SELECT, id_) for id_ in ids]
        return min((self._held[key] for key in keys if key in self._held), default=None)

    def may_create_in(self, schema: Schema) -> bool:
        return self.owns(schema) or self.holds(Privilege.CREATE, schema.id)
