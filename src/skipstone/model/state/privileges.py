"""Access control: an account's users, roles and grants. Nothing is allowed until granted.

An account is one tenant of a lake, with tables and users of its own. A grant names a table, view,
schema or warehouse by its id. So it follows a renaming, and does not pass to a clone, or to another
object of the same name. A grant on a schema or on the account applies to everything that is ever in
it.

SELECT covers only the versions of the lake from the time of its grant on. Through a chain of roles,
the latest grant in the chain counts; of several chains, the earliest result counts. For example, if
a role got SELECT at version 5 and a user got that role at version 9, the user can read versions
from 9 on. An object's creator and the admins can read every version.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum
from math import inf
from typing import NamedTuple

from skipstone.common.identifiers import fold_case
from skipstone.model.schema.definitions import Relation, Schema
from skipstone.model.schema.schema_objects import SchemaObject
from skipstone.model.state.snapshot import Definitions

WHOLE_ACCOUNT = "account"
"""The object id of a grant that applies to the whole account."""


class Privilege(StrEnum):
    """What a grant allows. ROLE is membership: the object of that grant is a role."""

    SELECT = "SELECT"
    INSERT = "INSERT"
    UPDATE = "UPDATE"
    DELETE = "DELETE"
    CREATE = "CREATE"
    USAGE = "USAGE"
    ROLE = "ROLE"


ROW_PRIVILEGES = (Privilege.SELECT, Privilege.INSERT, Privilege.UPDATE, Privilege.DELETE)


class Principal(NamedTuple):
    """A user or a role. A role has no `password_hash`."""

    id: str
    name: str
    password_hash: str | None = None

    @property
    def kind(self) -> str:
        return "role" if self.password_hash is None else "user"


ADMIN = Principal("admin", "admin")
"""The built-in role of every account, which may do everything in that account."""


class Grant(NamedTuple):
    """One privilege on one object, given to a user or role.

    `since` is the version that the lake had when the grant was made.
    """

    grantee_id: str
    privilege: str
    object_id: str
    since: int = 0


class AccessControlList:
    """All users, roles and grants of one account, at one moment. It never changes.

    A user and a role may have the same name.

    Args:
        changes: The catalog's count of changes to users, roles and grants, which tells whether this
            list is current.
        version: If given, the list is for reading that version of the lake, and later grants of
            SELECT do not count.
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
        """Return the list for a transaction that reads this version of the lake."""
        if version >= self._last_granted or version == self.version:
            return self
        grants = (grant for each in self._grants.values() for grant in each)
        return AccessControlList(self.changes, self.by_id.values(), grants, version)

    def find(self, kind: str, name: str) -> Principal | None:
        return self._by_name.get((kind, fold_case(name)))

    def grants_to(self, principal_id: str) -> list[Grant]:
        return self._grants.get(principal_id, [])

    def with_roles(self, principal_id: str) -> list[str]:
        """Return the principal's id, and the ids of its roles, direct or through other roles."""
        return list(self.roles_since(principal_id))

    def roles_since(self, principal_id: str) -> dict[str, int]:
        """Map each id of `with_roles` to the version since which the principal has had it."""
        found, pending = {principal_id: 0}, [principal_id]
        for id_ in pending:
            for grant in self.grants_to(id_):
                role, since = grant.object_id, max(found[id_], grant.since)
                if grant.privilege == Privilege.ROLE and since < found.get(role, inf):
                    found[role] = since
                    pending.append(role)
        return found

    def privileges_of(self, user_id: str) -> UserPrivileges:
        """Return the user's effective privileges. A user who has been dropped has none."""
        if (privileges := self._privileges.get(user_id)) is None:
            privileges = self._privileges[user_id] = UserPrivileges(self, user_id)
        return privileges


class UserPrivileges:
    """The effective privileges of one user, from direct grants and through roles.

    The creator of an object owns it, and may do everything with it except grant it to others. An
    admin counts as the owner of everything.
    """

    def __init__(self, acl: AccessControlList, user_id: str) -> None:
        roles = acl.roles_since(user_id)
        self.acl = acl
        self.user = acl.by_id.get(user_id) or Principal("", "")
        self.is_admin = ADMIN.id in roles
        self._granted_since: dict[tuple[str, str], int] = {}
        for id_, role_since in roles.items():
            for grant in acl.grants_to(id_):
                key, since = (grant.privilege, grant.object_id), max(role_since, grant.since)
                is_too_late = acl.version is not None and since > acl.version
                if not (is_too_late and grant.privilege == Privilege.SELECT):
                    self._granted_since[key] = min(since, self._granted_since.get(key, since))

    def at(self, version: int) -> UserPrivileges:
        """Return the same user's privileges in a transaction that reads this version."""
        return self.acl.at(version).privileges_of(self.user.id)

    def holds(self, privilege: Privilege, object_id: str) -> bool:
        """Whether the user is an admin, or has the privilege on the object or the whole account."""
        granted = self._granted_since
        return (
            self.is_admin
            or (privilege, object_id) in granted
            or (privilege, WHOLE_ACCOUNT) in granted
        )

    def owns(self, owned: Relation | Schema | SchemaObject) -> bool:
        return self.is_admin or owned.creator_id == self.user.id

    def may(
        self, privilege: Privilege, relation: Relation | SchemaObject, definitions: Definitions
    ) -> bool:
        """Whether the user owns the object, or holds the privilege on it or on its schema."""
        if self.owns(relation) or self.holds(privilege, relation.id):
            return True
        schema = definitions.schemas.get(fold_case(relation.schema))
        return schema is not None and self.holds(privilege, schema.id)

    def first_readable_version(self, relation: Relation, definitions: Definitions) -> int | None:
        """Return the first version of the relation that the user may read; None without SELECT."""
        if self.owns(relation):
            return 0
        schema = definitions.schemas.get(fold_case(relation.schema))
        ids = [relation.id, WHOLE_ACCOUNT, *([schema.id] if schema else [])]
        keys = [(Privilege.SELECT, id_) for id_ in ids]
        return min(
            (self._granted_since[key] for key in keys if key in self._granted_since), default=None
        )

    def may_create_in(self, schema: Schema) -> bool:
        return self.owns(schema) or self.holds(Privilege.CREATE, schema.id)
