"""Handlers of GRANT, REVOKE and SHOW GRANTS.

Grants refer to objects by id, so they survive a rename. GRANT and REVOKE take effect at once, and
cannot run inside a transaction.
"""

from __future__ import annotations

from collections.abc import Iterator

from skipstone.catalog.admin import warehouses as listed
from skipstone.catalog.admin.principals import PrincipalEditor
from skipstone.common.identifiers import Name, fold_case
from skipstone.errors import ProgrammingError
from skipstone.model.schema.definitions import Relation, Schema, Table, View
from skipstone.model.schema.schema_objects import ObjectKind, SchemaObject
from skipstone.model.state.name_resolution import Namespace, is_index_table
from skipstone.model.state.privileges import (
    ROW_PRIVILEGES,
    WHOLE_ACCOUNT,
    AccessControlList,
    Grant,
    Principal,
    Privilege,
)
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.values.types import VARCHAR
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.parser.accounts import ChangeGrants, Grantee, ShowGrants
from skipstone.sql.parser.schema_objects import KINDS
from skipstone.statements.admin import warehouses
from skipstone.statements.auth import accounts
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import kind_of
from skipstone.statements.ddl.schema_objects import named_object
from skipstone.statements.results import StatementResult, report
from skipstone.table.lake import Lake

_PRIVILEGES_BY_KIND = {
    "table": ROW_PRIVILEGES,
    "view": (Privilege.SELECT,),
    "materialized view": (Privilege.SELECT,),
    **{each.noun: (Privilege.USAGE,) for each in ObjectKind},
    "schema": (*ROW_PRIVILEGES, Privilege.CREATE, Privilege.USAGE),
    "warehouse": (Privilege.USAGE,),
    "account": (*ROW_PRIVILEGES, Privilege.CREATE, Privilege.USAGE),
    "role": (Privilege.ROLE,),
}
_COLUMNS = dict.fromkeys(("grantee", "grantee_kind", "privilege", "object_kind", "object"), VARCHAR)


def change_grants(
    context: TransactionContext, statement: ChangeGrants, params: Params
) -> StatementResult:
    def change(editor: PrincipalEditor) -> None:
        acl, pairs = editor.acl, wanted
        if statement.kind == "role":
            roles = (accounts.principal_named(acl, "role", name[0]) for name in statement.objects)
            pairs = [(Privilege.ROLE, role.id) for role in roles]
        grantees = [_principal(acl, each) for each in statement.grantees]
        edit = editor.grant if statement.grants else editor.revoke
        edit(Grant(each.id, *pair) for each in grantees for pair in pairs)

    context.check_autocommit("GRANT" if statement.grants else "REVOKE")
    wanted = [
        (privilege, id_)
        for kind, id_ in _objects(context, statement)
        for privilege in _privileges_for(kind, statement)
    ]
    context.lake.catalog.principal_store.edit(change)
    return StatementResult()


def show_grants(
    context: TransactionContext, statement: ShowGrants, params: Params
) -> StatementResult:
    """List grants, including those through roles, and ownerships.

    Only admins and the lake's local owner, whose `privileges` are None, see those of other users.
    """
    acl, privileges = context.lake.catalog.principal_store.latest(), context.privileges
    ids, objects = list(acl.by_id), _all_objects(context.lake, context.snapshot, acl)
    if privileges and not privileges.is_admin:
        ids = acl.with_roles(privileges.user.id)
    elif statement.grantee:
        ids = acl.with_roles(_principal(acl, statement.grantee).id)
    rows = [
        (acl.by_id[id_].name, acl.by_id[id_].kind, grant.privilege, *objects[grant.object_id])
        for id_ in ids
        for grant in acl.grants_to(id_)
        if grant.object_id in objects  # a grant on a dropped table is kept for UNDROP
    ]
    rows += [
        (acl.by_id[each.creator_id].name, "user", "OWNER", *objects[each.id])
        for each in context.snapshot.definitions.by_id.values()
        if isinstance(each, Table | View | Schema | SchemaObject)
        and each.creator_id
        and each.creator_id in ids
    ]
    return report(context.engine, _COLUMNS, sorted(rows))


def _principal(acl: AccessControlList, grantee: Grantee) -> Principal:
    """Return the grantee. A name that both a user and a role have needs USER or ROLE."""
    kinds = [kind for kind in ("user", "role") if acl.find(kind, grantee.name)]
    if grantee.kind is None and len(kinds) > 1:
        raise ProgrammingError(f'"{grantee.name}" is a user and a role. Put USER or ROLE first.')
    kind = grantee.kind or ("role" if kinds == ["role"] else "user")
    return accounts.principal_named(acl, kind, grantee.name)


def _privileges_for(kind: str, statement: ChangeGrants) -> tuple[Privilege, ...]:
    """Return the statement's privileges that apply to this kind of object; for ALL, every one.

    One that does not apply is an error, except for ALL TABLES, which takes in views too.
    """
    suited = _PRIVILEGES_BY_KIND[kind]
    for privilege in statement.privileges:
        if privilege not in suited and statement.kind != "tables":
            raise ProgrammingError(
                f"A {kind} has no privilege {privilege}, but {', '.join(suited)}."
            )
    return tuple(each for each in statement.privileges or suited if each in suited)


def _objects(context: TransactionContext, statement: ChangeGrants) -> Iterator[tuple[str, str]]:
    """Yield the kind and id of each object that the statement names, unless they are roles."""
    if statement.kind == "account":
        yield "account", WHOLE_ACCOUNT
    for name in statement.objects:
        if statement.kind == "warehouse":
            yield (
                "warehouse",
                warehouses.usable(context.lake, context.privileges, ".".join(name)).id,
            )
        elif statement.kind == "schema":
            yield "schema", _schema(context.namespace, name).id
        elif statement.kind == "tables":
            schema = fold_case(_schema(context.namespace, name).name)
            for (its_schema, _), each in context.snapshot.definitions.relations.items():
                if its_schema == schema and not is_index_table(each):
                    yield kind_of(each), each.id
        elif statement.kind in KINDS:
            found = named_object(context.namespace, statement.kind, name)
            yield found.kind.noun, found.id
        elif statement.kind == "relation":
            yield kind_of(relation := _relation(context.namespace, name)), relation.id


def _schema(namespace: Namespace, name: Name) -> Schema:
    return namespace.definitions.schemas[fold_case(namespace.schema_for_new((*name, "")))]


def _relation(namespace: Namespace, name: Name) -> Relation:
    found = None if namespace.is_temporary(name) else namespace.find(name)
    if found and is_index_table(found):
        raise ProgrammingError(
            f'"{found.name}" is the table of an index, and has its table\'s grants.'
        )
    return found or namespace.table(name)


def _all_objects(
    lake: Lake, snapshot: Snapshot, acl: AccessControlList
) -> dict[str, tuple[str, str]]:
    """Return the kind and name of every object that can be granted, by its id."""
    definitions = snapshot.definitions
    with lake.catalog.database.connect() as connection:
        found = {each.id: ("warehouse", each.name) for each in listed.read(connection).values()}
    found[WHOLE_ACCOUNT] = "account", lake.account.name
    found |= {id_: ("role", each.name) for id_, each in acl.by_id.items()}
    found |= {each.id: ("schema", each.name) for each in definitions.schemas.values()}
    found |= {e.id: (e.kind.noun, f"{e.schema}.{e.name}") for e in definitions.objects.values()}
    relations = (each for each in definitions.by_id.values() if isinstance(each, Table | View))
    return found | {each.id: (kind_of(each), f"{each.schema}.{each.name}") for each in relations}
