"""Prepared statements and portals, the two objects of the protocol's extended queries.

A *prepared statement* is a parsed statement with the types of its parameters. A *portal* is such a
statement with values for them, and once it has run, the rows that have yet to be sent.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from skipstone.engine.cursor import Columns
from skipstone.engine.results import Rows
from skipstone.model.values.types import SqlType
from skipstone.server.description import Signature, has_rows
from skipstone.server.postgres import commands
from skipstone.server.postgres.pg_catalog.dialect import USER_KEYWORDS, may_be_catalog_query
from skipstone.server.postgres.results import ResultFormat, RowSender, formats_for
from skipstone.server.postgres.rewrites import showing_parameter_types
from skipstone.server.postgres.sqlstates import (
    FEATURE_NOT_SUPPORTED,
    PROTOCOL_VIOLATION,
    ProtocolError,
)
from skipstone.server.postgres.values import pg_types as pg
from skipstone.server.postgres.values.decoders import decode
from skipstone.sql import ast_statements as st
from skipstone.sql.lexer.parameters import Params, parameter_names, with_casts
from skipstone.sql.lexer.tokenizer import tokenize
from skipstone.sql.parser.session import Execute

CHANGED_RESULT = "cached plan must not change result type"
"""PostgreSQL's own words, on which drivers prepare the statement again."""

_MAX_PARAMETERS = 65_535
_NOUNS = ("CREATE", "DROP", "ALTER", "REFRESH", "DISCARD")
_ADJECTIVES = ("OR", "REPLACE", "TEMP", "TEMPORARY", "UNIQUE", "EXTERNAL", "RECURSIVE")
# Their Python values are texts, which an expression would not take for what they are.
_ALWAYS_CAST = (pg.INTERVAL, pg.TIME, pg.TIMETZ, pg.JSON, pg.JSONB)


class PreparedStatement:
    """One statement, or with None an empty one.

    Attributes:
        types: The type of each parameter. It is None until either the client or DuckDB has told.
        reads_catalog: Whether it has turned out to be a query of `pg_catalog`.
        signature: What binding the statement has shown, once that has been needed.
    """

    def __init__(self, statement: st.Statement | None, oids: Sequence[int] = ()) -> None:
        self.statement = statement
        takes_parameters = statement is not None and statement.takes_parameters
        names = parameter_names(statement.text) if statement and takes_parameters else []
        if not all(each.isdecimal() and 0 < int(each) <= _MAX_PARAMETERS for each in names):
            raise ProtocolError("42P02", "Parameters are written $1, $2 and so on.")
        self._numbers = list(map(int, names))
        count = max([len(oids), *self._numbers])
        self.types = [pg.BY_OID.get(each) for each in [*oids, *[0] * count][:count]]
        self.reads_catalog = False
        self.signature: Signature | None = None
        self._shape: list[int] | None = None
        self._names: Sequence[str] | None = None
        self._format: tuple[object, ResultFormat] | None = None

    @cached_property
    def may_have_rows(self) -> bool:
        own = commands.ShowParameter | commands.Fetch | Execute
        return bool(
            self.statement and (isinstance(self.statement, own) or has_rows(self.statement))
        )

    @cached_property
    def may_read_catalog(self) -> bool:
        return isinstance(self.statement, st.Query) and may_be_catalog_query(self.statement.text)

    @cached_property
    def runnable(self) -> st.Statement:
        """The statement with the casts of `typed_text`. All `types` must be known."""
        assert self.statement is not None
        if (text := self.typed_text()) == self.statement.text:
            return self.statement
        return commands.parse_commands(text)[0]

    @cached_property
    def names_the_user(self) -> bool:
        """Whether it has `current_user` or the like, which DuckDB takes to be "duckdb"."""
        text = self.statement.text if self.statement else ""
        if not any(each in text.upper() for each in USER_KEYWORDS):  # far quicker than tokenizing
            return False
        return any(each.keyword in USER_KEYWORDS for each in tokenize(text))

    def known_types(self) -> dict[str, str]:
        """Return DuckDB's type for each parameter that has a type so far, by its number."""
        any_scale = {pg.NUMERIC: "DECIMAL", pg.NUMERIC.array: "DECIMAL[]"}
        return {str(at): any_scale.get(t, t.sql) for at, t in enumerate(self.types, 1) if t}

    def adopt_types(self, inferred: Mapping[str, SqlType]) -> None:
        """Give the parameters that have no type those that DuckDB has inferred."""
        for at, type_ in enumerate(self.types):
            if type_ is None and (found := inferred.get(str(at + 1))):
                self.types[at] = pg.pg_type_of(found)

    def text_for_inference(self) -> str:
        """Return a text from which DuckDB may infer more types than from the statement's own."""
        assert self.statement is not None
        return showing_parameter_types(with_casts(self.statement.text, self.known_types()))

    def promise(self, form: ResultFormat | None) -> None:
        """Note that the client relies on these columns from now on, or with None on none."""
        self._shape, self._names = form.shape if form else None, None

    def typed_text(self) -> str:
        """Return the text with casts around those parameters whose values do not show their types.

        DuckDB would type a result column by the size of a parameter's value. In a query's last
        WHERE, a cast would do no good, and slow a lookup down.
        """
        assert self.statement is not None
        text = self.statement.text
        if not self._numbers:
            return text
        filters = [each.start for each in tokenize(text) if each.keyword == "WHERE"]
        head = text[: filters[-1] if filters else None] if self.may_have_rows else ""
        in_results = parameter_names(head) if isinstance(self.statement, st.Query) else ()
        casts = {
            str(number): type_.sql
            for number, type_ in enumerate(self.types, 1)
            if type_ and (type_.element or type_).sql
            if type_.element or type_ in _ALWAYS_CAST or str(number) in in_results
        }
        return with_casts(text, casts)

    def values(self, codes: Sequence[int], data: Sequence[bytes | None]) -> Params:
        """Decode the parameters of a Bind message. All `types` must be known."""
        if len(data) != len(self.types):
            raise ProtocolError(
                PROTOCOL_VIOLATION,
                f"The statement has {len(self.types)} parameters, and got {len(data)} values.",
            )
        given = zip(data, self.types, formats_for(codes, len(data)), strict=True)
        values = [None if d is None else decode(d, t or pg.TEXT, binary) for d, t, binary in given]
        if len(self._numbers) < len(values):  # DuckDB takes no value that the text does not use
            return {str(number): values[number - 1] for number in self._numbers} or None
        return values or None

    def format_of(self, rows: Rows, codes: Sequence[int]) -> ResultFormat:
        """Return how to send a result. Raise if its columns are not those that were promised."""
        key = rows.names, rows.duckdb_types, codes
        if self._format is None or self._format[0] != key:
            columns = [(n, pg.with_oids(t) if self.reads_catalog else t) for n, t in rows.columns]
            self._format = key, ResultFormat(columns, codes)
        self._names = self._names or rows.names
        if self._shape and (self._shape, self._names) != (self._format[1].shape, rows.names):
            raise ProtocolError(FEATURE_NOT_SUPPORTED, CHANGED_RESULT)
        return self._format[1]

    def tag(self, count: int) -> str:
        """Return the text of CommandComplete, for a run that has sent or written so many rows."""
        return f"{self._verb} {max(count, 0)}" if self._has_count else self._verb

    @cached_property
    def _verb(self) -> str:
        match statement := self.statement:
            case st.Insert():
                return "INSERT 0"
            case st.Query() | Execute() | st.CreateTable(query=str()):
                return "SELECT"
            case st.Modify():
                words = (each.keyword for each in tokenize(statement.text))
                return next(each for each in words if each in ("UPDATE", "DELETE", "MERGE"))
            case st.Truncate():
                return "TRUNCATE TABLE"
            case commands.DeclareCursor():
                return "DECLARE CURSOR"
            case commands.CloseCursor():
                return "CLOSE CURSOR"
        assert statement is not None
        verb, *others = (each.keyword for each in islice(tokenize(statement.text), 6))
        noun = next((each for each in others if each not in _ADJECTIVES), "") * (verb in _NOUNS)
        return f"{verb} {noun} {'VIEW' * (noun == 'MATERIALIZED')}".strip()

    @cached_property
    def _has_count(self) -> bool:
        return self._verb in ("SELECT", "INSERT 0", "UPDATE", "DELETE", "MERGE", "COPY", "FETCH")


@dataclass(eq=False)
class Portal:
    """A statement with its parameters, which runs once.

    Attributes:
        codes: The formats in which the client wants the columns.
        is_held: Whether it outlasts its transaction, as a cursor WITH HOLD does.
        declared_in: For a cursor, the number of its transaction, until that has committed.
        tag: The text of its CommandComplete, if that is not the statement's usual one.
        count: The number of rows written, once it has run.
        rows: Its result, until `sender` takes that over.
    """

    prepared: PreparedStatement
    params: Params = None
    codes: Sequence[int] = ()
    is_held: bool = False
    declared_in: int | None = None
    has_run: bool = False
    tag: str = ""
    count: int = -1
    seconds: float = 0
    rows: Rows | None = None
    sender: RowSender | None = None

    @property
    def columns(self) -> Columns | None:
        """The columns of its result, if it has run and has one."""
        return self.sender.form.columns if self.sender else self.rows.columns if self.rows else None

    def close(self) -> None:
        if self.sender:
            self.sender.close()
        self.rows = None
