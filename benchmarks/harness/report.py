"""Formatting of results as the Markdown tables of docs/operations/benchmarks.md."""

# Rows of the final table: what was measured, and the result.
Figures = list[tuple[str, str]]


def format_speedup_and_times(ours: float, theirs: float) -> str:
    """Return text such as "4.0x faster (2.5 ms and 10 ms)", given two times in milliseconds."""
    return f"{format_speedup(ours, theirs)} ({ours:,.1f} ms and {theirs:,.0f} ms)"


def format_peak_memory(peak_bytes: float, seconds: float) -> str:
    return f"{peak_bytes / 1e9:.2f} GB resident at most, in {seconds:.0f} s"


def format_speedup(ours: float, theirs: float) -> str:
    """Return text such as "4.0x faster" or "1.5x slower", given two times in the same unit."""
    return f"{theirs / ours:.1f}x faster" if ours <= theirs else f"{ours / theirs:.1f}x slower"


def print_table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> None:
    for row in (header, ("---",) * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)
