"""The macros of the dbt adapter, as a dbt project."""

from pathlib import Path

PACKAGE_PATH = str(Path(__file__).parent)
