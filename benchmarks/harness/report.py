"""Figures as the lines of docs/operations/benchmarks.md."""

Figures = list[tuple[str, str]]


def both(ours: float, theirs: float) -> str:
    return f"{against(ours, theirs)} ({ours:,.1f} ms and {theirs:,.0f} ms)"


def memory_text(peak: float, seconds: float) -> str:
    return f"{peak / 1e9:.2f} GB resident at most, in {seconds:.0f} s"


def against(ours: float, theirs: float) -> str:
    return f"{theirs / ours:.1f}x faster" if ours <= theirs else f"{ours / theirs:.1f}x slower"


def print_table(head: tuple[str, ...], rows: list[tuple[str, ...]]) -> None:
    for row in (head, ("---",) * len(head), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)
