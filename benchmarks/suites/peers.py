"""The parts that compare Skipstone with other systems, which `--only peers` runs."""

import statistics
from argparse import Namespace
from pathlib import Path

from cases import comparison
from cases import everyday as everyday_case
from cases.start_up import time_start
from cases.tpch import Tpch
from harness import data
from harness.report import Figures, print_table
from harness.tables import lineitem_table
from harness.workload import CLASSES, RUNS
from systems.skipstone import Skipstone


def sf1(arguments: Namespace, work: Path) -> Figures:
    """The classes a to e on every system at SF1. This part draws the chart."""
    results = comparison.time_at_rest(data.lineitem(arguments.data, 1), work / "all", 1, RUNS[1])
    if arguments.chart:
        from chart import draw

        draw(results, arguments.chart)
    return _report_comparison("SF1", results)


def sf10(arguments: Namespace, work: Path) -> Figures:
    """The classes a to e on every system at SF10."""
    source = data.lineitem(arguments.data, 10)
    return _report_comparison("SF10", comparison.time_at_rest(source, work / "all", 10, RUNS[10]))


def changing(arguments: Namespace, work: Path) -> Figures:
    """The classes a to e between upserts, at SF1."""
    source = data.lineitem(arguments.data, 1)
    return _report_comparison(
        "SF1 under upserts", comparison.time_under_upserts(source, work / "all", 1)
    )


def changing10(arguments: Namespace, work: Path) -> Figures:
    """The classes a to e between upserts, at SF10."""
    source = data.lineitem(arguments.data, 10)
    return _report_comparison(
        "SF10 under upserts", comparison.time_under_upserts(source, work / "all", 10)
    )


def steady(arguments: Namespace, work: Path) -> Figures:
    """The classes a to d after a warm-up, on the fastest systems at SF1."""
    return _report_steady(arguments, work, 1)


def steady10(arguments: Namespace, work: Path) -> Figures:
    """The same at SF10."""
    return _report_steady(arguments, work, 10)


def _report_steady(arguments: Namespace, work: Path, scale: int) -> Figures:
    """Print the times, and return Skipstone's lead over the fastest peer of each class."""
    found = comparison.time_steadily(data.lineitem(arguments.data, scale), work / "all", scale)
    figures = []
    for state, results in zip(("at rest", "under upserts"), found, strict=True):
        _report_comparison(title := f"SF{scale}, warm, {state}", results)
        ours = results.pop(Skipstone.name)
        leads = (min(each[name] for each in results.values()) / ours[name] for name in CLASSES)
        figures.append((f"{title}: a to d", ", ".join(f"{each:.1f}x" for each in leads)))
    return figures


def tpch(arguments: Namespace, work: Path) -> Figures:
    """TPC-H at SF1 against DuckDB over Parquet, before and after the advisor's design."""
    if arguments.tpch is None:
        return [("TPC-H", "not measured without --tpch")]
    lake = Tpch(arguments.data, 1, arguments.tpch, work / "lake")
    plain = lake.all_times()
    seconds, growth = lake.follow_advice()
    advised = lake.all_times()
    rows = [
        (f"Q{number}", *(f"{ms:.0f}" for ms in (*before, *after)))
        for number, (before, after) in enumerate(zip(plain, advised, strict=True), 1)
    ]
    print_table(("TPC-H SF1, ms", "no index", "DuckDB", "advised", "DuckDB"), rows)
    figures = []
    for design, times in (("no index", plain), ("`ADVISE BUDGET '4x' APPLY`", advised)):
        ours, theirs = map(sum, zip(*times, strict=True))
        ratios = [one / other for one, other in times]
        worst = f"Q{ratios.index(max(ratios)) + 1} at {max(ratios):.2f}x"
        figure = f"{ours / theirs:.2f}x its time in all ({ours:,.0f} ms and {theirs:,.0f} ms), "
        figure += f"{statistics.geometric_mean(ratios):.2f}x as a mean, and {worst}"
        figures.append((f"TPC-H SF1 with {design}, against DuckDB over Parquet", figure))
    return [*figures, ("the same: `ADVISE ... APPLY`", f"{seconds:.0f} s; {growth:.1f}x the disk")]


def start(arguments: Namespace, work: Path) -> Figures:
    """A new process with one lookup, against one that only imports the same libraries."""
    Skipstone(lineitem_table(data.lineitem(arguments.data, 1)), work / "lake").db.close()
    ours, theirs, libraries = time_start(work / "lake")
    title = f"a new process with one lookup, against importing {', '.join(sorted(libraries))}"
    return [(title, f"{ours / theirs:.2f}x its time ({ours:.0f} ms and {theirs:.0f} ms)")]


def everyday(arguments: Namespace, work: Path) -> Figures:
    """An application's lookups and one-row writes, against DuckDB, SQLite and PostgreSQL."""
    case = everyday_case
    with case.systems(work) as systems:
        at_rest = [case.race(systems, each, 0) for each in case.LOOKUPS]
        pair = {name: systems[name] for name in ("Skipstone", "DuckDB")}
        writes = [case.race(pair, each, 0) for each in case.WRITES]
        changed = [case.race(pair, each, 1) for each in case.LOOKUPS]
        caches = {name: size for name, size, *_ in systems["Skipstone"]("SHOW CACHES", [])}

    def cells(times: dict[str, list[float]]) -> list[str]:
        return [f"{case.steady(each) * 1000:,.0f}" for each in times.values()]

    first = f"Skipstone, first {case.FIRST_RUNS}"
    header = "lookups, µs", first, *systems, *(f"{name} after writes" for name in pair)
    rows = []
    for each, before, after in zip(case.LOOKUPS, at_rest, changed, strict=True):
        mean = statistics.mean(before["Skipstone"][: case.FIRST_RUNS])
        rows.append((each.name, f"{mean * 1000:,.0f}", *cells(before), *cells(after)))
    print_table(header, rows)
    rows = [(each.name, *cells(times)) for each, times in zip(case.WRITES, writes, strict=True)]
    print_table(("durable writes of one row, µs", *pair), rows)
    return [("memory of the decoded blocks", f"{caches['blocks'] / 1e6:,.0f} MB")]


def _report_comparison(title: str, results: dict[str, dict[str, float]]) -> list[tuple[str, str]]:
    """Print every system's results, and return the ratio of Skipstone to the fastest peer."""
    ranked = sorted(results, key=lambda name: results[name]["mean"])
    rows = [
        (
            name,
            *(f"{x:,.{0 if x >= 100 else 1 if x >= 10 else 2}f}" for x in results[name].values()),
        )
        for name in ranked
    ]
    print_table((f"{title}, ms", *results[Skipstone.name]), rows)
    peer = next(name for name in ranked if name != Skipstone.name)
    ours, theirs = results[Skipstone.name]["mean"], results[peer]["mean"]
    figure = f"{max(ours / theirs, theirs / ours):.2f}x {'faster' if ours < theirs else 'slower'}"
    return [(f"{title}, a to e against the fastest peer, {peer}", figure)]


PARTS = sf1, changing, steady, everyday, tpch, start, sf10, changing10, steady10
