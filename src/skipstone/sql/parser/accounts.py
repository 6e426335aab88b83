"""The statements about accounts, users, roles and grants, and their parsers.

`parse_show` and `parse_grant` start at the statement's first word. The others start after the words
in their names, such as `parse_create` after CREATE. `parse_use` starts after USE ACCOUNT.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from skipstone.common.identifiers import Name
from skipstone.errors import NotSupportedError
from skipstone.model.state.privileges import Privilege
from skipstone.sql.ast_statements import Statement
from skipstone.sql.lexer.tokenizer import TokenReader

KINDS = ("ACCOUNT", "USER", "ROLE")

_PRIVILEGES = [each for each in Privilege if each is not Privilege.ROLE]
_OBJECTS = {
    "ALL TABLES IN SCHEMA": "tables", "SCHEMA": "schema", "DATABASE": "schema",
    "WAREHOUSE": "warehouse", "TABLE": "relation", "MATERIALIZED VIEW": "relation",
    "VIEW": "relation", "SEQUENCE": "SEQUENCE", "TYPE": "TYPE", "MACRO TABLE": "MACRO TABLE",
    "MACRO": "MACRO", "FUNCTION": "MACRO",
}  # fmt: skip


@dataclass(frozen=True)
class CreateAccount(Statement):
    """`CREATE ACCOUNT [IF NOT EXISTS] name`"""

    name: str
    if_not_exists: bool


@dataclass(frozen=True)
class DropAccount(Statement):
    """`DROP ACCOUNT [IF EXISTS] name [CASCADE]`"""

    name: str
    if_exists: bool
    cascade: bool


@dataclass(frozen=True)
class UseAccount(Statement):
    """`USE ACCOUNT name`"""

    is_session_control = True

    name: str


class ShowAccounts(Statement):
    """`SHOW ACCOUNTS`"""


@dataclass(frozen=True)
class PrincipalStatement(Statement):
    """The base of the statements about one user or role, which may end in `IN ACCOUNT account`.

    `kind` is "user" or "role". An `account` of None means the connection's own.
    """

    kind: str
    name: str
    account: str | None


@dataclass(frozen=True)
class CreatePrincipal(PrincipalStatement):
    """`CREATE USER [IF NOT EXISTS] name PASSWORD '...'` or `CREATE ROLE [IF NOT EXISTS] name`."""

    if_not_exists: bool
    password: str | None = field(repr=False)


@dataclass(frozen=True)
class SetPassword(PrincipalStatement):
    """`ALTER USER name [SET] PASSWORD '...'`"""

    password: str = field(repr=False)


@dataclass(frozen=True)
class DropPrincipal(PrincipalStatement):
    """`DROP USER [IF EXISTS] name` or `DROP ROLE [IF EXISTS] name`."""

    if_exists: bool


@dataclass(frozen=True)
class ShowPrincipals(Statement):
    """`SHOW USERS` or `SHOW ROLES`. `kind` is "user" or "role"."""

    kind: str


@dataclass(frozen=True)
class Grantee:
    """`[USER | ROLE] name`. Without a `kind`, the name alone must tell which is meant."""

    kind: str | None
    name: str


@dataclass(frozen=True)
class ChangeGrants(Statement):
    """`GRANT privileges ON objects TO grantees`, `GRANT ROLE roles TO grantees`, or a REVOKE.

    Attributes:
        grants: False for REVOKE.
        privileges: Empty for ALL, which means every privilege that applies to the objects.
        kind: What the objects are: "relation", "schema", "tables" (for ALL TABLES IN SCHEMA),
            "warehouse", "account" or "role".
    """

    grants: bool
    privileges: tuple[Privilege, ...]
    kind: str
    objects: tuple[Name, ...]
    grantees: tuple[Grantee, ...]


@dataclass(frozen=True)
class ShowGrants(Statement):
    """`SHOW GRANTS [TO grantee]`"""

    grantee: Grantee | None


def parse_create(reader: TokenReader) -> Statement:
    """Parse CREATE ACCOUNT, USER or ROLE, from after the word CREATE."""
    kind, if_not_exists = reader.next().keyword.lower(), reader.accept("IF NOT EXISTS")
    name = reader.identifier()
    if kind == "account":
        reader.finish()
        return CreateAccount(reader.text, name, if_not_exists)
    password = _password(reader) if kind == "user" else None
    return CreatePrincipal(reader.text, kind, name, _account(reader), if_not_exists, password)


def parse_drop(reader: TokenReader) -> Statement:
    """Parse DROP ACCOUNT, USER or ROLE, from after the word DROP."""
    kind, if_exists = reader.next().keyword.lower(), reader.accept("IF EXISTS")
    name = reader.identifier()
    if kind != "account":
        return DropPrincipal(reader.text, kind, name, _account(reader), if_exists)
    cascade = reader.accept("CASCADE")
    reader.finish()
    return DropAccount(reader.text, name, if_exists, cascade)


def parse_alter_user(reader: TokenReader) -> SetPassword:
    name = reader.identifier()
    reader.accept("SET")
    password = _password(reader)
    return SetPassword(reader.text, "user", name, _account(reader), password)


def parse_use(reader: TokenReader) -> UseAccount:
    name = reader.identifier()
    reader.finish()
    return UseAccount(reader.text, name)


def parse_show(reader: TokenReader) -> Statement | None:
    """Parse SHOW ACCOUNTS, USERS, ROLES or GRANTS. Return None for any other SHOW."""
    if reader.accept("SHOW ACCOUNTS"):
        return ShowAccounts(reader.text)
    for kind in ("user", "role"):
        if reader.accept(f"SHOW {kind.upper()}S"):
            return ShowPrincipals(reader.text, kind)
    if not reader.accept("SHOW GRANTS"):
        return None
    is_named = reader.accept("TO") or reader.accept("FOR")
    return ShowGrants(reader.text, _grantee(reader) if is_named else None)


def parse_grant(reader: TokenReader) -> ChangeGrants:
    """Parse GRANT or REVOKE."""
    grants = reader.next().keyword == "GRANT"
    privileges: tuple[Privilege, ...] = ()
    if reader.accept("ALL"):
        reader.accept("PRIVILEGES")
    elif reader.peek().keyword in _PRIVILEGES or reader.peek(1).keyword == "ON":
        privileges = reader.comma_list(lambda: _privilege(reader))
    else:
        privileges = (Privilege.ROLE,)
    objects: tuple[Name, ...]
    if Privilege.ROLE in privileges:
        reader.accept("ROLE")
        kind, objects = "role", reader.comma_list(lambda: (reader.identifier(),))
    else:
        reader.expect("ON")
        kind, objects = _objects(reader)
    reader.expect("TO" if grants else "FROM")
    grantees = reader.comma_list(lambda: _grantee(reader))
    if reader.sees("WITH"):
        raise NotSupportedError("Only the role admin can grant. Leave out WITH.")
    reader.finish()
    return ChangeGrants(reader.text, grants, privileges, kind, objects, grantees)


def _privilege(reader: TokenReader) -> Privilege:
    if reader.peek().keyword not in _PRIVILEGES:
        reader.fail(f"one of {', '.join(_PRIVILEGES)}")
    privilege = Privilege(reader.next().keyword)
    if reader.sees("("):
        raise NotSupportedError("A grant is on all columns. Grant a view that has only some.")
    return privilege


def _objects(reader: TokenReader) -> tuple[str, tuple[Name, ...]]:
    if reader.accept("ACCOUNT"):
        return "account", ()
    kind = next((kind for words, kind in _OBJECTS.items() if reader.accept(words)), "relation")
    return kind, reader.comma_list(reader.name)


def _grantee(reader: TokenReader) -> Grantee:
    has_kind = reader.peek().keyword in ("USER", "ROLE") and reader.peek(1).text not in ("", ",")
    return Grantee(reader.next().keyword.lower() if has_kind else None, reader.identifier())


def _password(reader: TokenReader) -> str:
    reader.accept("WITH")
    reader.expect("PASSWORD")
    reader.accept("=")
    if reader.peek().kind != "string":
        reader.fail("a password in single quotes")
    return reader.next().value


def _account(reader: TokenReader) -> str | None:
    """Read an optional `IN ACCOUNT name`, which must end the statement."""
    name = reader.identifier() if reader.accept("IN ACCOUNT") else None
    reader.finish()
    return name
