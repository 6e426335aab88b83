"""The interactive SQL shell, which `skipstone sql` opens at a terminal."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from skipstone.cli.output import note
from skipstone.cli.script import run_script
from skipstone.client.connection import Connection
from skipstone.errors import Error
from skipstone.sql.parser.script import ends_statement
from skipstone.sql.quoting import identifier

_HISTORY_FILE = ".skipstone_history"
_OWN_KEYWORDS = (
    "CLONE", "CLUSTER", "FILES", "HISTORY", "OPTIMIZE", "REBUILD", "RESTORE", "RETAIN", "TUNING",
    "UNDROP", "direct_lookups", "kdtree", "use_indexes", "zorder",
)  # fmt: skip
_QUITS = ("quit", "exit", ".quit", ".exit", "\\q")
_HELPS = ("help", ".help", "\\?")
_HELP = """End each statement with a semicolon. Tab completes, Ctrl-C cancels, Ctrl-D leaves.
  SHOW TABLES;  DESCRIBE t;  SHOW INDEX ON t;  SHOW FILES FROM t;  SHOW HISTORY;
  CREATE TABLE t AS FROM 'file.csv';
  CREATE INDEX i ON t [USING sorted | zorder | kdtree] (column, ...);
  EXPLAIN ANALYZE SELECT ...;"""
_NAMES = """
    SELECT table_name FROM information_schema.tables
    UNION SELECT column_name FROM information_schema.columns
    UNION SELECT schema_name FROM information_schema.schemata WHERE catalog_name = current_catalog
"""


def run_shell(db: Connection, output_format: str, keeps_history: bool) -> None:
    """Read and run statements until the user quits.

    Args:
        keeps_history: Whether to save what is typed to a file in the home folder.
    """
    completer = SqlCompleter(db)
    prompt: PromptSession[str] = PromptSession(
        lambda: "skipstone*> " if db.in_transaction else "skipstone> ",
        history=_history() if keeps_history else InMemoryHistory(),
        completer=completer,
        complete_while_typing=False,
        multiline=True,
        prompt_continuation="       ... ",
        key_bindings=_key_bindings(),
    )
    note('End each statement with a semicolon. Type "help" for examples, and Ctrl-D to leave.')
    while True:
        try:
            text = prompt.prompt()
            if _command(text) in _QUITS:
                return
            if _command(text) in _HELPS:
                note(_HELP)
            else:
                completer.forget_names()
                run_script(db, text, output_format, timed=True)
        except EOFError:
            return
        except KeyboardInterrupt:
            note("Cancelled.")
        except Error as error:
            note(f"Error: {error}")


class SqlCompleter(Completer):
    """Tab completion. It offers the lake's names first, and then keywords.

    The names are fetched at the first Tab after each statement.
    """

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._words: list[str] | None = None

    def forget_names(self) -> None:
        self._words = None

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        typed = re.split(r'[^\w"]', document.text_before_cursor)[-1]
        start = typed.lstrip('"').lower()
        with suppress(Error):  # as after a failure in a transaction
            for word in self._known_words():
                if word.lstrip('"').lower().startswith(start):
                    yield Completion(word, -len(typed))

    def _known_words(self) -> list[str]:
        if self._words is None:
            names = [name for name, *_ in (*self._db.sql(_NAMES), *self._db.sql("SHOW INDEXES"))]
            quoted = [name if name.isidentifier() else identifier(name) for name in names if name]
            keywords = self._db.sql("SELECT upper(keyword_name) FROM duckdb_keywords()")
            self._words = [*sorted(quoted), *sorted({*_OWN_KEYWORDS, *(w for (w,) in keywords)})]
        return self._words


def _command(text: str) -> str:
    return text.strip().removesuffix(";").lower()


def _key_bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("enter")
    def run_or_continue(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if _command(buffer.text) in ("", *_QUITS, *_HELPS) or ends_statement(buffer.text):
            buffer.validate_and_handle()
        else:
            buffer.insert_text("\n")

    return bindings


class _History(FileHistory):
    """The history file. It leaves out any entry that contains the word "password"."""

    def store_string(self, string: str) -> None:
        if "password" not in string.lower():
            super().store_string(string)


def _history() -> History:
    path = Path.home() / _HISTORY_FILE
    try:
        path.touch(mode=0o600)  # statements may hold private data
    except OSError:
        return InMemoryHistory()
    return _History(path)
