"""Handlers of ROTATE KEYS, ROTATE ROOT KEY, REKEY and SHOW KEYS, for an encrypted lake.

Rotating retires encryption keys and makes new ones. REKEY encrypts again what still uses a retired
key. None of these statements makes a version of the lake.
"""

from __future__ import annotations

from dataclasses import replace

from skipstone.catalog.db.commit_times import now
from skipstone.catalog.db.keyring import ACCOUNT, QUERIES, Keyring
from skipstone.catalog.keys import rotation
from skipstone.catalog.versions.definition_formats import KINDS
from skipstone.common.identifiers import Name
from skipstone.errors import ProgrammingError
from skipstone.maintain import rekey
from skipstone.model.state.name_resolution import Namespace
from skipstone.model.values.types import BIGINT, DOUBLE, TIMESTAMPTZ, VARCHAR
from skipstone.sql.ast_statements import Rekey, RotateKeys, RotateRoot, ShowKeys
from skipstone.sql.lexer.parameters import Params
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.results import StatementResult, receipt, report
from skipstone.store.crypto.root_keys import root_key
from skipstone.table.lake import Lake

_SHOW_COLUMNS = {
    **dict.fromkeys(("level", "name", "key_id", "state"), VARCHAR),
    **dict.fromkeys(("created", "retired"), TIMESTAMPTZ),
    "age_days": DOUBLE,
}
_REKEY_COLUMNS = dict.fromkeys(("files", "bytes", "keys_destroyed"), BIGINT)


def rotate(context: TransactionContext, statement: RotateKeys, params: Params) -> StatementResult:
    """Replace the active encryption keys of one table, or of the whole account, by new ones."""
    context.check_autocommit("ROTATE KEYS")
    keyring, owner_id = _keyring(context.lake), _owner_id(context.namespace, statement.table)
    count = context.lake.catalog.database.write(
        lambda c: rotation.rotate(c, keyring, lambda key: owner_id in (None, key.owner_id))
    )
    return receipt(context.engine, {"keys_retired": BIGINT}, [count])


def rotate_root(
    context: TransactionContext, statement: RotateRoot, params: Params
) -> StatementResult:
    """Wrap the accounts' keys with a new root key, which this connection uses from then on."""
    context.check_autocommit("ROTATE ROOT KEY")
    if context.lake.account.id:  # only the default account's id is empty
        raise ProgrammingError("The root key is the whole lake's. USE ACCOUNT default first.")
    keyring = _keyring(context.lake)
    root = root_key(statement.key, context.lake.store.external_files.settings)
    context.lake.catalog.database.write(lambda c: rotation.change_root(c, keyring, root))
    keyring.root = root
    context.connection_state.options = replace(context.connection_state.options, key=statement.key)
    with context.lake.catalog.database.connect() as connection:
        connection.reclaim_space()
    return StatementResult()


def run_rekey(context: TransactionContext, statement: Rekey, params: Params) -> StatementResult:
    context.check_autocommit("REKEY")
    done = rekey.rekey(
        context.lake, _keyring(context.lake), _owner_id(context.namespace, statement.table)
    )
    return receipt(context.engine, _REKEY_COLUMNS, done)


def show(context: TransactionContext, statement: ShowKeys, params: Params) -> StatementResult:
    rows, owners = [], context.snapshot.definitions.by_id
    for key in _keyring(context.lake).stored():
        owner = owners.get(key.owner_id)
        level = KINDS[type(owner)] if owner else "dropped"
        level = {ACCOUNT: "account", QUERIES: "queries"}.get(key.owner_id, level)
        name = context.lake.account.name if key.owner_id == ACCOUNT else owner and owner.name
        state, age = "retired" if key.retired else "active", (now() - key.created) / 86_400e6
        rows.append((level, name, key.id, state, key.created, key.retired, round(age, 3)))
    return report(
        context.engine, _SHOW_COLUMNS, sorted(rows, key=lambda row: (row[0], row[1] or ""))
    )


def _keyring(lake: Lake) -> Keyring:
    if (keyring := lake.catalog.database.keyring) is None:
        raise ProgrammingError("This lake is not encrypted. Only a new lake can be given a key.")
    return keyring


def _owner_id(namespace: Namespace, name: Name | None) -> str | None:
    """Return the id under which a table or view owns encryption keys. None if none is named."""
    return (namespace.find(name) or namespace.table(name)).id if name else None
