"""Each feature of a lake on a local disk, by itself."""

import statistics
from argparse import Namespace
from pathlib import Path

from cases import builds, changes, many_files
from cases import upserts as keyed
from cases.advice import Designs
from cases.formats import time_csv_loads
from cases.skipping import Pair
from cases.views import Pricing, refresh_times, unmatched_times
from harness import data
from harness.report import Figures, against, both, memory_text, print_table
from harness.tables import lineitem_table, orders_table
from harness.timing import time_classes
from harness.workload import RUNS
from systems.chdb import Chdb
from systems.deltalake import Delta, DeltaSourceOrder, DeltaZOrder
from systems.duckdb import DuckDbTable, HandPickedFiles
from systems.skipstone import Skipstone, SkipstoneExternal


def floor(arguments: Namespace, work: Path) -> Figures:
    figures = []
    for scale, runs in RUNS.items():
        lake = Skipstone(lineitem_table(data.lineitem(arguments.data, scale)), work / str(scale))
        ours, least = time_classes([lake, HandPickedFiles(lake)], scale, runs).values()
        figure = f"{ours['mean'] / least['mean']:.2f}x its time"
        figures.append((f"SF{scale}, a to d against {HandPickedFiles.name}", figure))
    index = "CREATE INDEX within_limit ON lineitem (l_partkey)"
    build = memory_text(*builds.peak_memory(work / "10", "2GB", index))
    return [*figures, ("SF10, index build with `memory_limit='2GB'`", build)]


def build(arguments: Namespace, work: Path) -> Figures:
    seconds = builds.time_builds(data.lineitem(arguments.data, 1), work / "builds")
    return [
        (
            f"SF1, {ours} against DuckDB's {theirs}",
            f"{seconds[ours] / seconds[theirs]:.2f}x its time "
            f"({seconds[ours]:.2f} s and {seconds[theirs]:.2f} s)",
        )
        for ours, theirs in (("load", "plain COPY"), ("index", "sorted COPY"))
    ]


def files(arguments: Namespace, work: Path) -> Figures:
    few, many = many_files.time_lookups(work).values()
    figure = f"{many / few:.2f}x its time ({many:.2f} ms and {few:.2f} ms)"
    return [("a lookup among 100,000 files, against one among 100", figure)]


def commits(arguments: Namespace, work: Path) -> Figures:
    ours, theirs = changes.inserts_a_second(work)
    few, many = changes.connect_times(work, (100, 100_000))
    return [
        (
            "durable one-row inserts, against deltalake",
            f"{ours / theirs:.1f}x as many ({ours:,.0f} and {theirs:,.0f} a second)",
        ),
        (
            "connect and a lookup after 100,000 commits, against after 100",
            f"{many / few:.2f}x its time ({many:.1f} ms and {few:.1f} ms)",
        ),
    ]


def updates(arguments: Namespace, work: Path) -> Figures:
    source = data.lineitem(arguments.data, 1)
    lake = Skipstone(lineitem_table(source), work / "lake")
    updated = changes.Updated(lake.table, work / "lake")
    clean, dirty = time_classes([lake, updated], 1, RUNS[1]).values()
    ratios = ", ".join(f"{name} {dirty[name] / clean[name]:.2f}x" for name in clean)
    figures = [
        ("SF1, classes after 1% of the rows were updated, against before", ratios),
        ("SF1, data files that `CLONE` writes", str(updated.files_of_clone)),
    ]
    conditions = changes.one_row_conditions(source, 2 * RUNS[1])
    small = changes.one_row_changes(lake, conditions)
    delta = changes.delta_one_row_changes(source, work / "delta", conditions[:20])
    source = data.lineitem(arguments.data, 10)
    conditions = changes.one_row_conditions(source, 2 * RUNS[1])
    large = changes.one_row_changes(Skipstone(lineitem_table(source), work / "large"), conditions)
    for verb, (ms, size) in small.items():
        against = f"{delta[verb] / ms:.0f}x faster ({ms:.1f} ms and {delta[verb]:,.0f} ms)"
        scaled = f"{large[verb][0] / ms:.2f}x its time ({large[verb][0]:.1f} ms)"
        figures += [
            (f"SF1, one-row `{verb}` against deltalake", f"{against}; writes {size / 1000:.0f} kB"),
            (f"SF10, one-row `{verb}` against SF1", scaled),
        ]
    return figures


def upserts(arguments: Namespace, work: Path) -> Figures:
    source = data.orders(arguments.data, 1)
    kinds = Skipstone, Delta, DuckDbTable, Chdb
    systems = [kind(orders_table(source), work / kind.__name__) for kind in kinds]
    workload = keyed.Workload(source)
    writes, reads = keyed.upsert_times(systems, workload), keyed.read_times(systems, workload)
    rows = [
        (name, f"{writes[name]:.1f}", *(f"{ms:.2f}" for ms in reads[name].values()))
        for name in writes
    ]
    print_table(("SF1 orders, ms", "upsert", *keyed.READS, "mean of reads"), rows)
    ours, *peers = writes
    figures = [
        (
            f"SF1, upserts and the reads after them, against {peer}",
            f"{against(writes[ours], writes[peer])}; "
            f"{against(reads[ours]['mean'], reads[peer]['mean'])}",
        )
        for peer in peers
    ]
    source = data.orders(arguments.data, 10)
    large = keyed.upsert_times(
        [Skipstone(orders_table(source), work / "large")], keyed.Workload(source)
    )
    scaled = f"{large[ours] / writes[ours]:.2f}x its time ({large[ours]:.1f} ms)"
    return [*figures, ("SF10, upserts against SF1", scaled)]


def stream(arguments: Namespace, work: Path) -> Figures:
    source = data.orders(arguments.data, 1)
    lake = Skipstone(orders_table(source), work / "lake")
    times, runs, amplifications = keyed.long_run(lake, keyed.Workload(source))
    windows = times.reshape(-1, keyed.WINDOW, 2).mean(axis=1)
    starts = range(1, keyed.LONG_RUN, keyed.WINDOW)
    rows = [
        (name, *(f"{ms:.0f}" for ms in windows[:, i])) for i, name in enumerate(("upsert", "reads"))
    ]
    print_table(("mean ms, from batch", *map(str, starts)), rows)
    (write, reads), both = windows[-1] / windows[0], windows[-1].sum() / windows[0].sum()
    errors, rate = keyed.contended(work / "lake", source)
    return [
        (
            "500 upserts with reads between them, the last 50 against the first 50",
            f"{both:.2f}x their time (upserts {write:.2f}x, reads {reads:.2f}x)",
        ),
        (
            "the same: most runs of a layout; write amplification",
            f"{runs}; {statistics.mean(amplifications):.1f} in each of the three layouts",
        ),
        ("4 processes that upsert the same keys", f"{errors} errors; {rate:.0f} batches a second"),
    ]


def keyload(arguments: Namespace, work: Path) -> Figures:
    figure = memory_text(*keyed.keyed_load(data.lineitem(arguments.data, 10), work))
    return [("a keyed load of 60 million unsorted rows with `memory_limit='2GB'`", figure)]


def skipping(arguments: Namespace, work: Path) -> Figures:
    pair = Pair(data.lineitem(arguments.data, 10), data.part(arguments.data, 10), work)
    [(rows,)] = pair.db.sql("SELECT count(*) FROM lineitem").fetchall()
    figures = [
        (
            f"SF10, {name}, against DuckDB over Parquet",
            f"{against(*ms)} ({ms[0]:.0f} ms and {ms[1]:,.0f} ms)",
        )
        for name, ms in pair.against_duckdb().items()
    ]
    figures += [
        (
            f"SF10, {name} that nothing helps, against no attempt",
            f"{ours / plain:.2f}x its time ({ours:,.0f} ms)",
        )
        for name, (ours, plain) in pair.against_no_attempt(work).items()
    ]
    return figures + [
        (
            f"SF10, the {kind} index",
            f"{pair.bytes_of(kind) / rows:.2f} bytes a row; built in {pair.seconds[kind]:.0f} s",
        )
        for kind in ("bloom", "ngram")
    ]


def views(arguments: Namespace, work: Path) -> Figures:
    source = data.lineitem(arguments.data, 1)
    pricing = Pricing(source, work / "keyed")
    figures = [("SF1, Q1 through a view, against DuckDB over Parquet", both(*pricing.fresh()))]
    for how, is_write_only in (("", False), (", under `write_only`", True)):
        wrote, first, second, theirs = pricing.after_upserts(is_write_only)
        figure = f"{both(first, theirs)}; the next takes {second:.1f} ms, the upsert {wrote:.0f} ms"
        figures.append((f"the first Q1 after 10,000 upserts{how}", figure))
    figures += [
        (
            f"SF1, {name} that matches none of 50 views",
            f"{ours / plain:.2f}x its time ({ours:.2f} ms)",
        )
        for name, (ours, plain) in unmatched_times(source, work).items()
    ]
    refresh = refresh_times(data.lineitem(arguments.data, 10), work / "large")
    return [*figures, ("SF10, a refresh after 0.1% new rows, against a full one", both(*refresh))]


def advice(arguments: Namespace, work: Path) -> Figures:
    designs = Designs(data.lineitem(arguments.data, 1), work)
    rows = [(name, *(f"{ms:.2f}" for ms in each.values())) for name, each in designs.times.items()]
    print_table(("SF1 design, ms", *designs.times["none"]), rows)
    head = "advised", "serves", "kB expected", "kB measured", "gain expected", "gain measured"
    print_table(head, designs.estimates())
    none, advised, by_hand = (each["mean"] for each in designs.times.values())
    figure = f"{against(advised, none)} than no design; {advised / by_hand:.2f}x the time by hand"
    return [
        ("SF1, classes b to d and Q1 after `ADVISE BUDGET '4x' APPLY`", figure),
        ("the same: `ADVISE` alone", f"{designs.seconds:.1f} s"),
    ]


def formats(arguments: Namespace, work: Path) -> Figures:
    source = data.lineitem(arguments.data, 1)
    ours, theirs = time_csv_loads(source, work)
    load = f"{ours / theirs:.2f}x its time ({ours:.1f} s and {theirs:.1f} s)"
    table = lineitem_table(source)
    peers = [
        DeltaSourceOrder(table, work / "delta", is_tuned=True),
        DeltaZOrder(table, work / "z", is_tuned=True),
    ]
    external = SkipstoneExternal(lineitem_table(work / "delta"), work / "lake")
    times = time_classes([external, *peers], 1, RUNS[1])
    for each in times.values():
        del each["a"]
        each["mean"] = statistics.geometric_mean(each[name] for name in "bcd")
    rows = [(name, *(f"{ms:.2f}" for ms in each.values())) for name, each in times.items()]
    print_table(("SF1 in Delta, ms", *"bcd", "mean"), rows)
    mean = times[external.name]["mean"]
    title = "SF1, classes b to d on an external Delta table, against"
    return [
        ("SF1, a load from CSV, against DuckDB's with whole-file typing", load),
        *((f"{title} {each.name}", against(mean, times[each.name]["mean"])) for each in peers),
    ]


PARTS = (
    floor,
    build,
    files,
    commits,
    updates,
    upserts,
    stream,
    keyload,
    skipping,
    views,
    advice,
    formats,
)
