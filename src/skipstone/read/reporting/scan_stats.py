"""`Scan`, the public record of what a query read of one table."""

from __future__ import annotations

from dataclasses import dataclass

from skipstone.plan.access_path import AccessPath


@dataclass(frozen=True)
class Scan:
    """How much of one table reference was read, and how much there was.

    A copy that is behind its table is read together with the table's newer cubes, called its tail.
    The counts include the tail. Deleted rows count until a merge drops them.

    Attributes:
        source: The name of the table, index or view that was read.
        rows_read: The rows of the blocks that survived pruning. DuckDB skips further, by page.
        bytes_read: The stored size of the needed columns in those blocks.
        log_rows: The rows that are in no file yet. They count in `rows_total`, not in `rows_read`.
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
            table=(access_path.stands_for or access_path.request.table).name,
            source=chosen.layout.name,
            cubes_read=len(selections),
            cubes_total=len(chosen.cubes.cubes) + len(chosen.tail.cubes),
            files_read=sum(len(each.file_numbers()) for each in selections),
            files_total=chosen.cubes.files + chosen.tail.files,
            blocks_read=sum(len(each.blocks) for each in selections),
            blocks_total=chosen.cubes.blocks + chosen.tail.blocks,
            rows_read=sum(each.rows() for each in selections),
            rows_total=chosen.rows_total + access_path.table_data.log.rows,
            bytes_read=sum(each.bytes(access_path.request.column_ids) for each in selections),
            tail_files_read=sum(len(each.file_numbers()) for each in tail),
            log_rows=access_path.table_data.log.rows,
        )
