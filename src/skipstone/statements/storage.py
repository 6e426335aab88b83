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
    snapshot, shapes = session.outlook.pin()
    lake = session.lake
    rows = [
        (layout.name, cube.id, None, lake.store.locate(file.path), file.rows, file.bytes)
        for layout in snapshot.definitions.layouts(shapes.namespace.table(statement.table))
        for cube in snapshot.cubes(layout.id).cubes
        for file in lake.manifest(cube).files
    ]
    return session.report(_FILES, rows)


def checkpoint(session: Session, statement: Checkpoint, params: Params) -> Outcome:
    """Every write is already a cube when it commits, so nothing is left to flush."""
    session.lake.check_writable()
    return Outcome()


def optimize(session: Session, statement: Optimize, params: Params) -> Outcome:
    session.lake.check_writable()
    namespace = session.outlook.namespace()
    tables = [namespace.table(statement.table)] if statement.table else namespace.definitions.tables
    for table in tables:
        session.upkeep.optimize(table)
    return Outcome()
