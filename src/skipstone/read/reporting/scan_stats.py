"""What a query read, for people and programs."""

from __future__ import annotations

from dataclasses import dataclass

from skipstone.plan.access_path import AccessPath


@dataclass(frozen=True)
class Scan:
    """One table reference. `source` names the table, index or view that was read.

    A copy that is behind is read together with the table's newer cubes, its tail. The counts
    include those. `rows_read` and `bytes_read` are those of the blocks that bounds let through;
    DuckDB skips further by page. `log_rows` are in no file yet, and count only in `rows_total`.
    Deleted rows count until a merge drops them.
    """

    table: str
    source: str
    cubes_read: int
    cubes_total: int
    files_read: int
    files_total: int
    blocks_read: int
    blocks_total: int
    rows_read: int
    rows_total: int
    bytes_read: int
    tail_files_read: int
    log_rows: int

    @staticmethod
    def of(access_path: AccessPath) -> Scan:
        chosen = access_path.chosen
        selections = chosen.selections
        tail = [each for each in selections if each.cube.layout_id != chosen.layout.id]
        return Scan(
            table=(access_path.stands_for or access_path.use.table).name,
            source=chosen.layout.name,
            cubes_read=len(selections),
            cubes_total=len(chosen.cubes.cubes) + len(chosen.tail.cubes),
            files_read=sum(len(each.file_numbers()) for each in selections),
            files_total=chosen.cubes.files + chosen.tail.files,
            blocks_read=sum(len(each.blocks) for each in selections),
            blocks_total=chosen.cubes.blocks + chosen.tail.blocks,
            rows_read=sum(each.rows() for each in selections),
            rows_total=chosen.rows_total + access_path.table_data.log.rows,
            bytes_read=sum(each.bytes(access_path.use.column_ids) for each in selections),
            tail_files_read=sum(len(each.file_numbers()) for each in tail),
            log_rows=access_path.table_data.log.rows,
        )
