"""The README's bar chart of the comparison at SF1."""

from pathlib import Path

from harness.workload import ALL_CLASSES
from matplotlib import rc_context
from matplotlib.figure import Figure

_OURS, _THEIRS, _INK = "#1f6feb", "#afb8c1", "#24292f"


def draw(times: dict[str, dict[str, float]], path: Path) -> None:
    """Draw a panel for each query class and one for their mean, with the fastest system on top.

    Args:
        times: Median milliseconds, by system and then by query class or "mean".
    """
    systems = sorted(times, key=lambda system: -times[system]["mean"])
    titles = {name: title for name, (_, title) in ALL_CLASSES.items()}
    titles["mean"] = "geometric mean"
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    figure.suptitle(
        "TPC-H lineitem, 6 million rows: median milliseconds a query (shorter is faster)",
        x=0.01,
        ha="left",
        fontsize=11,
        color=_INK,
    )
    for axes, name in zip(figure.subplots(1, len(titles), sharey=True), titles, strict=True):
        values = [times[system][name] for system in systems]
        colours = [_OURS if system == "Skipstone" else _THEIRS for system in systems]
        axes.bar_label(axes.barh(systems, values, color=colours), fmt="%.1f", padding=3, fontsize=9)
        axes.set_title(titles[name], loc="left", fontsize=9, color=_INK)
        axes.set(xlim=(0, max(values) * 1.3), xticks=[], frame_on=False)
        axes.tick_params(length=0, labelsize=9)
    # A fixed salt and no date, so that the same times give the same file.
    with rc_context({"svg.hashsalt": "skipstone", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
