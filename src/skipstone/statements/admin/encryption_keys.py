"""ROTATE KEYS, REKEY and SHOW KEYS. None makes a version of the lake."""

from __future__ import annotations

from dataclasses import replace

from skipstone.catalog.db.commit_times import now
from skipstone.catalog.db.keyring import ACCOUNT, QUERIES, Keyring
from skipstone.catalog.keys import rotation
from skipstone.catalog.versions.definition_formats import KINDS
from skipstone.common.identifiers import Name
from skipstone.engine.private_api import Params
from skipstone.errors import ProgrammingError
from skipstone.maintain import rekey
from skipstone.model.values.types import BIGINT, DOUBLE, TIMESTAMPTZ, VARCHAR
from skipstone.sql.ast_statements import Rekey, RotateKeys, RotateRoot, ShowKeys
from skipstone.statements.context.transaction_context import StatementResult, TransactionContext
from skipstone.store.crypto.root_keys import root_key

_SHOWN = {
    **dict.fromkeys(("level", "name", "key_id", "state"), VARCHAR),
    **dict.fromkeys(("created", "retired"), TIMESTAMPTZ),
    "age_days": DOUBLE,
}


def rotate(session: TransactionContext, statement: RotateKeys, params: Params) -> StatementResult:
    session.check_lone("ROTATE KEYS")
    keyring, owner_id = _keyring(session), _owner_id(session, statement.table)
    count = session.lake.catalog.database.write(
        lambda c: rotation.rotate(c, keyring, lambda key: owner_id in (None, key.owner_id))
    )
    return StatementResult(
        session.engine.constant_rows({"keys_retired": BIGINT}, [[count]]), is_receipt=True
    )


def rotate_root(
    session: TransactionContext, statement: RotateRoot, params: Params
) -> StatementResult:
    session.check_lone("ROTATE ROOT KEY")
    if session.lake.account.id:
        raise ProgrammingError("The root key is the whole lake's. USE ACCOUNT default first.")
    keyring, root = _keyring(session), root_key(statement.key, session.lake.store.outside.settings)
    session.lake.catalog.database.write(lambda c: rotation.change_root(c, keyring, root))
    keyring.root = root
    session.workspace.settings = replace(session.workspace.settings, key=statement.key)
    with session.lake.catalog.database.connect() as connection:
        connection.give_back_space()
    return StatementResult()


_REKEYED = dict.fromkeys(("files", "bytes", "keys_destroyed"), BIGINT)


def run_rekey(session: TransactionContext, statement: Rekey, params: Params) -> StatementResult:
    session.check_lone("REKEY")
    done = rekey.rekey(session.lake, _keyring(session), _owner_id(session, statement.table))
    rows = session.engine.constant_rows(_REKEYED, [done])
    return StatementResult(rows, is_receipt=True)


def show(session: TransactionContext, statement: ShowKeys, params: Params) -> StatementResult:
    rows, owners = [], session.snapshot.definitions.by_id
    for key in _keyring(session).stored():
        owner = owners.get(key.owner_id)
        level = KINDS[type(owner)] if owner else "dropped"
        level = {ACCOUNT: "account", QUERIES: "queries"}.get(key.owner_id, level)
        name = session.lake.account.name if key.owner_id == ACCOUNT else owner and owner.name
        state, age = "retired" if key.retired else "active", (now() - key.created) / 86_400e6
        rows.append((level, name, key.id, state, key.created, key.retired, round(age, 3)))
    return session.report(_SHOWN, sorted(rows, key=lambda row: (row[0], row[1] or "")))


def _keyring(session: TransactionContext) -> Keyring:
    if (keyring := session.lake.catalog.database.keyring) is None:
        raise ProgrammingError("This lake is not encrypted. Only a new lake can be given a key.")
    return keyring


def _owner_id(session: TransactionContext, name: Name | None) -> str | None:
    return (session.namespace.find(name) or session.namespace.table(name)).id if name else None
