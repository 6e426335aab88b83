"""Recognizes the queries of `pg_catalog`, and translates them from PostgreSQL's dialect.

Only what tools are known to send is translated: PostgreSQL's own types, operators and collations.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from skipstone.common.identifiers import Name, fold_case
from skipstone.server.postgres.values.decoders import decode
from skipstone.server.postgres.values.pg_types import TEXT
from skipstone.sql.lexer.tokenizer import Token, TokenReader, tokenize
from skipstone.sql.quoting import literal_list

VECTORS = ("indkey", "indoption", "indclass", "indcollation")
"""The columns whose arrays count from 0 in PostgreSQL, and are sent as numbers between spaces."""

_CALLS = "version|current_setting|set_config|current_schemas|to_reg(class|type)|format_type"
_MAY_BE = re.compile(rf"pg_|\b({_CALLS})\s*\(|\b(current|session)_user\b", re.IGNORECASE)
_TYPES = {
    **dict.fromkeys(("oid", "regnamespace", "xid"), "UINTEGER"),
    **dict.fromkeys(("name", "char", "regprocedure", "pg_node_tree"), "VARCHAR"),
    "int2vector": "SMALLINT[]",
    "oidvector": "UINTEGER[]",
}
_NAMED = ("regclass", "regtype")  # an OID, which reads as a name
_OPERATORS = {"~": "regexp_matches({}, {})", "!~": "NOT regexp_matches({}, {})"}
_OPERATORS |= {f"{name}*": call.replace("{})", "{}, 'i')") for name, call in _OPERATORS.items()}
_FUNCTIONS = {"json_build_object": "json_object"}
USER_KEYWORDS = ("CURRENT_USER", "SESSION_USER", "CURRENT_ROLE")
_NOT_CALLS = ("AND", "OR", "NOT", "ON", "IN", "SELECT", "WHERE", "WHEN", "THEN", "ELSE", "BY")


def may_be_catalog_query(text: str) -> bool:
    return bool(_MAY_BE.search(text))


def is_catalog_query(text: str) -> bool:
    """Whether a query names a table or function of `pg_catalog`, outside quotes and comments."""
    code = " ".join(each.value for each in tokenize(text) if each.kind != "string")
    return bool(_MAY_BE.search(code))


def sources(text: str) -> Iterator[Name]:
    """Yield the names that directly follow FROM or JOIN."""
    for token in tokenize(text):
        if token.keyword in ("FROM", "JOIN"):
            reader = TokenReader(text, token.end)
            if reader.peek().kind in ("word", "quoted", "string"):
                yield reader.name()


def translated(text: str) -> str:
    """Return a query of `pg_catalog` in DuckDB's dialect."""
    return _Translator(text).until_closed()


class _Translator:
    """Reads a query from left to right, and keeps what it has translated as a list of terms.

    A *term* is a name, a literal, a call or a pair of brackets, with the casts that follow it, or
    else a keyword or a symbol. So the last term is the operand of a cast or an operator.
    """

    def __init__(self, text: str) -> None:
        self._reader = TokenReader(text)

    def until_closed(self) -> str:
        """Translate up to the end, or to the closing bracket, which stays unread."""
        reader, terms = self._reader, list[str]()
        while not (reader.at_end or reader.peek().text in (")", "]")):
            if terms and (operator := self._operator()):
                terms[-1] = " " + _OPERATORS[operator].format(terms[-1], self._term())
            elif reader.accept("COLLATE"):
                reader.name()
            else:
                terms.append(self._term())
        return "".join(terms)

    def _operator(self) -> str:
        """Read an operator that matches a regular expression, if one comes next."""
        reader = self._reader
        is_named = reader.sees("OPERATOR ( PG_CATALOG .")
        start = end = 4 * is_named
        while reader.peek(end).text in ("!", "~", "*"):
            end += 1
        operator = "".join(reader.peek(at).text for at in range(start, end))
        for _ in range(end + is_named) if operator in _OPERATORS else ():
            reader.next()
        return operator if operator in _OPERATORS else ""

    def _term(self) -> str:
        """Read one term, and return it with the space that stood before it."""
        start = self._reader.peek().start
        space = " " * bool(re.fullmatch(r"[\s/]", self._reader.text[start - 1 : start]))
        return space + self._with_casts(self._operand())

    def _operand(self) -> str:
        reader = self._reader
        any(map(reader.accept, ("PG_CATALOG .", "INFORMATION_SCHEMA .")))
        token = reader.next()
        if token.text in ("(", "["):
            return self._bracketed(token)
        if token.text == "$":
            return f"${reader.next().text}"
        if token.kind == "string" and re.fullmatch("{[^:{}]*}", token.value):
            return literal_list(decode(token.value.encode(), TEXT.array, is_binary=False))
        if token.kind not in ("word", "quoted"):
            return token.text
        if token.keyword in USER_KEYWORDS:
            return "fact('user', '')"
        if token.keyword == "CAST" and reader.accept("("):
            return self._cast_call()
        name = _FUNCTIONS.get(fold_case(token.text), token.text)
        while reader.accept("."):
            name += f".{reader.next().text}"
        while reader.peek().text in ("(", "[") and token.keyword not in _NOT_CALLS:
            is_vector = reader.sees("[") and name.rpartition(".")[2] in VECTORS
            inside = self._bracketed(reader.next())
            name += f"[1 + {inside[1:]}" if is_vector else inside
        if re.match(rf"(?i)generate_subscripts\([\w.]*({'|'.join(VECTORS)}),", name):
            return f"({name} - 1)"
        return name

    def _bracketed(self, opening: Token) -> str:
        return opening.text + self.until_closed() + self._reader.next().text

    def _cast_call(self) -> str:
        """Translate the inside of `CAST(value AS type)`, and read the closing bracket."""
        reader = self._reader
        value = translated(reader.until("AS"))
        reader.expect("AS")
        cast = self._cast(f"({value})", is_last=False)
        reader.until(")")
        reader.expect(")")
        return cast

    def _with_casts(self, value: str) -> str:
        while self._reader.accept(": :"):
            value = self._cast(value, is_last=True)
        return value

    def _cast(self, value: str, is_last: bool) -> str:
        """Read a type, and return the cast of a value to it."""
        reader = self._reader
        reader.accept("PG_CATALOG .")
        name = fold_case(reader.next().value)
        size = self._bracketed(reader.next()) if reader.sees("(") else ""
        brackets = "[]" * reader.accept("[ ]")
        if name == "regproc":
            return f"to_regproc({value})"
        if name in _NAMED and not brackets:
            is_shown = is_last and reader.peek().keyword in ("AS", ",", "FROM", "")
            return f"{name}_name(to_{name}({value}))" if is_shown else f"to_{name}({value})"
        shown = re.fullmatch(rf"\(?to_({'|'.join(_NAMED)})\(.*\)", value, re.DOTALL)
        if shown and name in ("text", "varchar", "name"):
            return f"{shown[1]}_name({value})"
        type_ = "UINTEGER" if name in _NAMED else _TYPES.get(name, name)
        return f"CAST({value} AS {type_}{size}{brackets})"
