"""A view looks its names up whenever it is read. No user may change what those of others mean."""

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
from skipstone.sql.lexer.name_scan import words_in
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.table.lake import Lake
from skipstone.write.transaction import Transaction

_LIKE_A_FILE = re.compile(r"(?i)\.([ct]sv|parquet|xls[xm]|(nd)?jsonl?|(duck|d)?db)\b")


def check_new_view(
    context: TransactionContext, privileges: UserPrivileges, schema: str, query: str
) -> None:
    """Its names must mean nothing unreadable, also to those who see more and USE nothing."""
    seen, known = context.namespace, context.snapshot.definitions
    for name in _names_in(context.engine, context.snapshot, query):
        if _LIKE_A_FILE.search(".".join(name)):  # without its table, it would be that file
            raise AccessError(NO_FILES)
        meant = seen.find(name), Namespace(known, (fold_case(schema),)).find(name)
        for relation in filter(None, meant):
            require(privileges, Privilege.SELECT, relation, known)


def check_new_name(
    context: TransactionContext, privileges: UserPrivileges, schema: str, name: str
) -> None:
    """A name that a view of another's is waiting for can go only to the user who last had it."""
    known, newcomer = context.snapshot.definitions, View("", schema, name, "")
    if privileges.is_admin or (fold_case(schema), fold_case(name)) in known.relations:
        return
    after = Definitions([*known.by_id.values(), newcomer])
    for view in known.by_id.values():
        if not isinstance(view, View) or privileges.owns(view):
            continue
        if fold_case(name) not in words_in(view.sql).names:
            continue
        path = (fold_case(view.schema),)
        for each in _names_in(context.engine, context.snapshot, view.sql):
            if Namespace(after, path).find(each) is not newcomer:
                continue
            former = (
                None
                if Namespace(known, path).find(each)
                else _former(context.lake, context.transaction, schema, name)
            )
            if not (former and privileges.owns(former)):
                raise refusal(privileges, f'to be an admin, since a view of another reads "{name}"')


def _former(lake: Lake, transaction: Transaction, schema: str, name: str) -> Relation | None:
    base, key = transaction.base, (fold_case(schema), fold_case(name))
    earlier = lake.catalog.history.former_relations(base)
    named = (each for each, _ in earlier if (fold_case(each.schema), fold_case(each.name)) == key)
    return base.definitions.relations.get(key) or next(named, None)


def _names_in(engine: Engine, snapshot: Snapshot, query: str) -> Collection[Name]:
    """Of tables and views. Where the tree cannot tell, any word may be one, in any schema."""
    words = words_in(query)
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
