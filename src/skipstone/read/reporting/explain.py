"""The text of EXPLAIN: which source won, why, and what was skipped."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from skipstone.common.formatting import counted
from skipstone.model.state.layout import Layout
from skipstone.plan.access_path import AccessPath, LayoutOption
from skipstone.plan.expr.expressions import leaves
from skipstone.plan.expr.predicates import tests_in
from skipstone.plan.pruning.index_pruning import IndexPruningStats
from skipstone.read.reporting.scan_stats import Scan

_MEASUREMENT = re.compile(
    r"~?[\d,]+ rows?( +[\d.]+\w+)?"
    r"|(Total Time|Data Read|Total Files Read|Row Groups Scanned):[\w ./]+"
)


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.{0 if unit == 'B' or size >= 10 else 1}f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def describe(access_paths: Sequence[AccessPath], unclear: str, views: Sequence[str] = ()) -> str:
    sections = [_access_path(access_path) for access_path in access_paths] or [
        "Reads no table of the lake."
    ]
    if unclear and access_paths:
        sections.insert(0, f"This query reads whole tables, since {unclear}.")
    if views:
        sections.append("\n  ".join(["materialized views", *views]))
    return "\n\n".join(sections)


def describe_traffic(used: Counter[str]) -> str:
    """Without what DuckDB still had in its memory."""
    requests, hits = used["requests"], used["hits"]
    return (
        f"S3: {counted(requests, 'request')}, {size_text(used['bytes'])}. "
        f"Cache: {counted(hits, 'hit')} of {counted(hits + used['misses'], 'block')}."
    )


def without_files(plan: str, place: str) -> str:
    """DuckDB's, with those lines of its boxes left empty that have a part of a file's path."""
    marks = (".parquet", *(word for word in place.split() if "/" in word))
    cells = (" " * len(c) if any(m in c for m in marks) else c for c in plan.split("│"))
    return "│".join(cells)


def reads_deleted_rows(access_path: AccessPath) -> bool:
    return any(
        access_path.table_data.deleted.count_in(each.cube) for each in access_path.chosen.selections
    )


def without_constants(plan: str) -> str:
    """DuckDB's plan with no digits but those of its counts and times.

    DuckDB derives filters from the bounds of a file, which may be the values of deleted rows.
    """
    cells = plan.split("│")
    return "│".join(
        c if _MEASUREMENT.fullmatch(c.strip()) else re.sub(r"\d", "?", c) for c in cells
    )


def _access_path(access_path: AccessPath) -> str:
    scan, use = Scan.of(access_path), access_path.use
    tested = dict.fromkeys(c.name for test in tests_in(use.predicate) for c in leaves(test.subject))
    facts = [
        ("why", access_path.reason + _cost(access_path.chosen)),
        ("filters on", ", ".join(tested) or "no column"),
        *access_path.notes,
        *_summaries(access_path.removed or IndexPruningStats()),
        ("cubes", _share(scan.cubes_read, scan.cubes_total)),
        ("files", _share(scan.files_read, scan.files_total)),
        ("blocks", _share(scan.blocks_read, scan.blocks_total)),
        ("rows", _share(scan.rows_read, access_path.chosen.rows_total)),
        ("bytes", f"at most {size_text(scan.bytes_read)}, in {len(use.columns)} of "
                  f"{len(use.table.columns)} columns"),
    ]  # fmt: skip
    if access_path.chosen.tail.cubes:
        newer = access_path.chosen.rows_total - access_path.chosen.cubes.rows
        files = f"{scan.tail_files_read:,} of {access_path.chosen.tail.files:,} files"
        facts.append(("tail", f"{newer:,} newer rows are still only in the table; {files} read"))
    if scan.log_rows:
        facts.append(("log", f"{scan.log_rows:,} newest rows are in no file yet"))
    if deleted := sum(
        access_path.table_data.deleted.count_in(each.cube) for each in access_path.chosen.selections
    ):
        facts.append(("dead", f"{deleted:,} rows of these cubes are deleted, and are filtered out"))
    for i, loser in enumerate(access_path.losers):
        facts.append(("" if i else "passed over", f"{_title(loser.layout)}: {_verdict(loser)}"))
    lines = [f"  {label:<12} {text}" for label, text in facts]
    if access_path.stands_for:
        return "\n".join([f"{access_path.stands_for.name}: reads view {use.table.name}", *lines])
    name = use.table.name + (f" at version {use.past.version}" if use.past else "")
    return "\n".join([f"{name}: reads {_title(access_path.chosen.layout)}", *lines])


def _summaries(removed: IndexPruningStats) -> Iterator[tuple[str, str]]:
    for name, remark in removed.remarks.items():
        counts = f"removed {removed.files[name]:,} files and {removed.blocks[name]:,} blocks"
        yield "summary", f"{name}: {remark or counts}"


def _title(layout: Layout) -> str:
    order = layout.order_text
    return f"index {layout.name} ({order})" if layout.is_copy else f"the table ({order})"


def _share(read: int, total: int) -> str:
    skipped = f", {total - read:,} skipped ({(total - read) / total:.1%})" if read < total else ""
    return f"{read:,} of {total:,}{skipped}"


def _cost(candidate: LayoutOption) -> str:
    return f" (cost {size_text(candidate.cost)})" if candidate.cost else ""


def _verdict(loser: LayoutOption) -> str:
    if not loser.is_costed:
        return loser.verdict or "not considered"
    files = round(sum(len(each.file_numbers()) * each.scale for each in loser.selections))
    total = loser.cubes.files + loser.tail.files
    verdict = f"{loser.verdict}; " if loser.verdict else ""
    return f"{verdict}{files:,} of {total:,} files{_cost(loser)}"
