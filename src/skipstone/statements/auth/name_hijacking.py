"""Keeps one user from changing what the names in another user's view mean.

A view resolves its names each time that it is read. So if an admin's view reads `t`, a user who
could create a `t` that the view finds first would decide what the view returns. `check_new_name`
refuses such a name. `check_new_view` refuses a view whose names could mean something that its
creator may not read.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from skipstone.common.identifiers import Name, fold_case
from skipstone.engine.engine import Engine
from skipstone.engine.sandbox import NO_FILES
from skipstone.errors import AccessError
from skipstone.model.schema.definitions import Relation, View
from skipstone.model.state.name_resolution import Namespace
from skipstone.model.state.privileges import Privilege, UserPrivileges
from skipstone.model.state.snapshot import Definitions, Snapshot
from skipstone.plan.expr import duckdb_ast
from skipstone.read.visibility import refusal, require
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.table.lake import Lake
from skipstone.write.transaction import Transaction

_LIKE_A_FILE = re.compile(r"(?i)\.([ct]sv|parquet|xls[xm]|(nd)?jsonl?|(duck|d)?db)\b")


def check_new_view(
    context: TransactionContext, privileges: UserPrivileges, schema: str, query: str
) -> None:
    """Refuse a view unless its creator may read all that its names could mean.

    The names are resolved twice: as the creator sees them now, and as they would be for a reader
    who sees every definition and has run no USE.
    """
    namespace, definitions = context.namespace, context.snapshot.definitions
    for name in _names_in(context.engine, context.snapshot, query):
        if _LIKE_A_FILE.search(".".join(name)):  # with no such table, DuckDB would read that file
            raise AccessError(NO_FILES)
        meant = namespace.find(name), Namespace(definitions, (fold_case(schema),)).find(name)
        for relation in filter(None, meant):
            require(privileges, Privilege.SELECT, relation, definitions)


def check_new_name(
    context: TransactionContext, privileges: UserPrivileges, schema: str, name: str
) -> None:
    """Refuse a name for a new table or view if another user's view would then resolve to it.

    Admins are exempt. A user may also create again a relation that they owned, if it was the last
    to have the name and the view's reference now resolves to nothing.
    """
    definitions, newcomer = context.snapshot.definitions, View("", schema, name, "")
    if privileges.is_admin or (fold_case(schema), fold_case(name)) in definitions.relations:
        return
    after = Definitions([*definitions.by_id.values(), newcomer])
    for view in definitions.by_id.values():
        if not isinstance(view, View) or privileges.owns(view):
            continue
        if fold_case(name) not in scan_names(view.sql).names:
            continue
        path = (fold_case(view.schema),)
        for each in _names_in(context.engine, context.snapshot, view.sql):
            if Namespace(after, path).find(each) is not newcomer:
                continue
            former = (
                None
                if Namespace(definitions, path).find(each)
                else _former_relation(context.lake, context.transaction, schema, name)
            )
            if not (former and privileges.owns(former)):
                raise refusal(privileges, f'to be an admin, since a view of another reads "{name}"')


def _former_relation(
    lake: Lake, transaction: Transaction, schema: str, name: str
) -> Relation | None:
    """Return the relation that last had the name, if any is known."""
    base, key = transaction.base, (fold_case(schema), fold_case(name))
    earlier = lake.catalog.history.former_relations(base)
    named = (each for each, _ in earlier if (fold_case(each.schema), fold_case(each.name)) == key)
    return base.definitions.relations.get(key) or next(named, None)


def _names_in(engine: Engine, snapshot: Snapshot, query: str) -> Collection[Name]:
    """Return the names of the tables and views that a query may read.

    Where the syntax tree cannot tell, any word may be such a name, in any schema that is mentioned.
    """
    words = scan_names(query)
    with engine.cursor() as cursor:
        root = None if "changes" in words.calls else cursor.parse(query)
    if root:
        return [
            duckdb_ast.name_of(node)
            for node in duckdb_ast.walk(root)
            if node.get("type") == "BASE_TABLE"
        ]
    schemas = words.names & snapshot.definitions.schemas.keys()
    return [(*schema, name) for name in words.names for schema in ((), *zip(schemas))]
