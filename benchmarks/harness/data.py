"""The tables of TPC-H and TPC-DS as Parquet files, generated on first use and then reused."""

import subprocess
import sys
from pathlib import Path


def lineitem(folder: Path, scale: int) -> Path:
    return table(folder, scale, "lineitem")


def orders(folder: Path, scale: int) -> Path:
    return table(folder, scale, "orders")


def part(folder: Path, scale: int) -> Path:
    return table(folder, scale, "part")


def tpcds(folder: Path) -> list[Path]:
    """Return the paths of all tables of TPC-DS at SF1, and generate them if they are missing."""
    if not (tables := folder / "tpcds").exists():
        command = [Path(sys.executable).with_name("tpcgen-cli"), "tpcds", "parquet", "-s", "1"]
        subprocess.run([*command, "--output-dir", tables], check=True, capture_output=True)
    return sorted(tables.glob("*.parquet"))


def table(folder: Path, scale: int, name: str) -> Path:
    """Return the path of a table's file at this scale factor, and generate it if it is missing."""
    path = folder / f"sf{scale}" / f"{name}.parquet"
    if not path.exists():
        generator = Path(sys.executable).with_name("tpchgen-cli")
        options = ["-s", str(scale), "--tables", name, "--output-dir", str(path.parent)]
        subprocess.run([generator, "parquet", *options], check=True, capture_output=True)
    return path
