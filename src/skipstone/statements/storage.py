"""SHOW FILES, CHECKPOINT and OPTIMIZE."""

from skipstone.engine.native import Params
from skipstone.model.types import BIGINT, VARCHAR
from skipstone.sql.statements import Checkpoint, Optimize, ShowFiles
from skipstone.statements.session import Outcome, Session

_FILES = {
    **dict.fromkeys(("layout", "cube", "partition", "path"), VARCHAR),
    **dict.fromkeys(("rows", "bytes"), BIGINT),
}


def show_files(session: Session, statement: ShowFiles, params: Params) -> Outcome:
    lake, snapshot, table = session.lake, session.snapshot, session.namespace.table(statement.table)
    rows = [
        (layout.name, cube.id, None, lake.store.locate(file.path), file.rows, file.bytes)
        for layout in snapshot.definitions.layouts(table)
        for cube in snapshot.contents(table).cubes(layout.id).cubes
        for file in lake.files(cube)
    ]
    return session.report(_FILES, rows)


def checkpoint(session: Session, statement: Checkpoint, params: Params) -> Outcome:
    session.check_lone("CHECKPOINT")
    for table in session.snapshot.definitions.tables:
        session.upkeep.flush(table)
    return Outcome()


def optimize(session: Session, statement: Optimize, params: Params) -> Outcome:
    session.check_lone("OPTIMIZE")
    namespace = session.namespace
    tables = [namespace.table(statement.table)] if statement.table else namespace.definitions.tables
    for table in tables:
        session.upkeep.optimize(table)
    return Outcome()
