"""Handlers of the statements on accounts, users and roles.

An *account* is a separate part of a lake, with its own tables, users and roles. A *principal* is a
user or a role. The statements take effect at once, outside any transaction, and make no version of
the lake. Only the lake's local owner may reach an account other than the current one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from skipstone.catalog.admin import passwords
from skipstone.catalog.admin.principals import PrincipalEditor
from skipstone.common.formatting import printable
from skipstone.common.identifiers import DEFAULT_ACCOUNT, fold_case, new_id
from skipstone.errors import ProgrammingError, did_you_mean
from skipstone.model.state.privileges import ADMIN, AccessControlList, Principal
from skipstone.model.values.types import BOOLEAN, VARCHAR
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.parser import accounts as ac
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.results import StatementResult, report
from skipstone.table.tenancy import Tenancy, open_tenancy

_LONGEST_NAME = 128


def create_account(
    context: TransactionContext, statement: ac.CreateAccount, params: Params
) -> StatementResult:
    context.check_autocommit("CREATE ACCOUNT")
    _check_name(statement.name)
    with _tenancy(context) as tenancy:
        if not (tenancy.create(statement.name) or statement.if_not_exists):
            raise ProgrammingError(f'Account "{statement.name}" already exists.')
    return StatementResult()


def drop_account(
    context: TransactionContext, statement: ac.DropAccount, params: Params
) -> StatementResult:
    context.check_autocommit("DROP ACCOUNT")
    if fold_case(statement.name) in (DEFAULT_ACCOUNT, fold_case(context.lake.account.name)):
        raise ProgrammingError("Neither the default account nor the one in use can be dropped.")
    with _tenancy(context) as tenancy:
        if statement.if_exists and fold_case(statement.name) not in tenancy.all():
            return StatementResult()
        with tenancy.opened(tenancy.named(statement.name)) as lake:
            if lake.catalog.snapshot().version and not statement.cascade:
                raise ProgrammingError(
                    f'Account "{statement.name}" has been written to. CASCADE deletes all its '
                    "data and history, for good."
                )
            tenancy.drop(lake)
    return StatementResult()


def show_accounts(
    context: TransactionContext, statement: ac.ShowAccounts, params: Params
) -> StatementResult:
    """List all accounts for the lake's owner, and only the current one for a remote user."""
    accounts = [current := context.lake.account]
    if context.privileges is None:  # the lake's local owner, whom nothing limits
        with _tenancy(context) as tenancy:
            accounts = list(tenancy.all().values())
    rows = [(each.name, each.id == current.id) for each in accounts]
    return report(context.engine, {"name": VARCHAR, "is_current": BOOLEAN}, rows)


def create_principal(
    context: TransactionContext, statement: ac.CreatePrincipal, params: Params
) -> StatementResult:
    def change(editor: PrincipalEditor) -> None:
        if editor.acl.find(statement.kind, statement.name) is None:
            editor.put(Principal(new_id(), statement.name, password_hash))
        elif not statement.if_not_exists:
            raise ProgrammingError(f'{statement.kind.title()} "{statement.name}" already exists.')

    _check_name(statement.name)
    password_hash = (
        None if statement.password is None else passwords.hash_password(statement.password)
    )
    return _edit_principals(context, "CREATE", statement, change)


def set_password(
    context: TransactionContext, statement: ac.SetPassword, params: Params
) -> StatementResult:
    def change(editor: PrincipalEditor) -> None:
        user = principal_named(editor.acl, "user", statement.name)
        editor.put(user._replace(password_hash=password_hash))

    password_hash = passwords.hash_password(statement.password)
    return _edit_principals(context, "ALTER", statement, change)


def drop_principal(
    context: TransactionContext, statement: ac.DropPrincipal, params: Params
) -> StatementResult:
    def change(editor: PrincipalEditor) -> None:
        acl = editor.acl
        if acl.find(statement.kind, statement.name) == ADMIN:
            raise ProgrammingError('The role "admin" cannot be dropped.')
        if acl.find(statement.kind, statement.name) or not statement.if_exists:
            editor.drop(principal_named(acl, statement.kind, statement.name))

    return _edit_principals(context, "DROP", statement, change)


def show_principals(
    context: TransactionContext, statement: ac.ShowPrincipals, params: Params
) -> StatementResult:
    acl = context.lake.catalog.principal_store.latest()
    rows = [
        (each.name, ", ".join(acl.by_id[id_].name for id_ in acl.with_roles(each.id)[1:]))
        for each in acl.by_id.values()
        if each.kind == statement.kind
    ]
    return report(context.engine, {"name": VARCHAR, "roles": VARCHAR}, sorted(rows))


def principal_named(acl: AccessControlList, kind: str, name: str) -> Principal:
    """Return the user or role of that name, or raise with a suggestion."""
    if (found := acl.find(kind, name)) is None:
        hint = did_you_mean(name, (e.name for e in acl.by_id.values() if e.kind == kind))
        raise ProgrammingError(f'{kind.title()} "{name}" does not exist.{hint}')
    return found


def _edit_principals(
    context: TransactionContext,
    verb: str,
    statement: ac.PrincipalStatement,
    change: Callable[[PrincipalEditor], None],
) -> StatementResult:
    """Change the users and roles of the account that the statement names, or else this one."""
    context.check_autocommit(f"{verb} {statement.kind.upper()}")
    if fold_case(statement.account or "") in ("", fold_case(context.lake.account.name)):
        context.lake.catalog.principal_store.edit(change)
        return StatementResult()
    with (
        _tenancy(context) as tenancy,
        tenancy.opened(tenancy.named(statement.account or "")) as lake,
    ):
        lake.catalog.principal_store.edit(change)
    return StatementResult()


@contextmanager
def _tenancy(context: TransactionContext) -> Iterator[Tenancy]:
    """Yield the lake's accounts. They are listed in the default account, which may need opening."""
    assert context.privileges is None  # only the lake's local owner gets here
    if not context.lake.account.id:  # the default account's id is empty
        yield Tenancy(context.lake.shared)
        return
    with open_tenancy(context.connection_state.options) as tenancy:
        yield tenancy


def _check_name(name: str) -> None:
    """Refuse a name with / or : in it, since a login has the form `account/user:password`.

    A name must also be short and printable.
    """
    if len(name) > _LONGEST_NAME or {*"/:\n\t"} & {*name} or printable(name) != name:
        raise ProgrammingError(
            f"The name of an account, user or role has at most {_LONGEST_NAME} characters, and no "
            '"/", ":" or control character.'
        )
