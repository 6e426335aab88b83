"""TPC-H data, generated once into a folder."""

import subprocess
import sys
from pathlib import Path


def lineitem(folder: Path, scale: int) -> Path:
    path = folder / f"sf{scale}" / "lineitem.parquet"
    if not path.exists():
        generator = Path(sys.executable).with_name("tpchgen-cli")
        options = ["-s", str(scale), "--tables", "lineitem", "--output-dir", str(path.parent)]
        subprocess.run([generator, "parquet", *options], check=True, capture_output=True)
    return path
