"""Whether an index can stay when its table gets other columns."""

from skipstone.errors import ProgrammingError
from skipstone.index.registry import check_index, is_known
from skipstone.model.schema.definitions import Index, Table
from skipstone.model.state.layout import Layout
from skipstone.table.format.sort_key_arrays import can_be_summarized


def fits(index: Index, table: Table) -> bool:
    if not index.suits(table):
        return False
    layout = Layout.of_index(table, index)
    if index.is_summary and not all(can_be_summarized(c.type) for c in layout.key_columns):
        return False
    try:
        if is_known(layout):
            check_index(layout)
    except ProgrammingError:
        return False
    return True
