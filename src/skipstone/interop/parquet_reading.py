"""Parquet files, which have their own types."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from skipstone.engine.link import Columns, Link
from skipstone.interop.inputs import Input
from skipstone.interop.reading import Reading
from skipstone.sql.quoting import exact_path, literal_list


def read_parquet(paths: Iterable[str]) -> str:
    # Other writers leave NaN out of their bounds.
    options = "union_by_name = true, hive_partitioning = false, can_have_nan = true"
    return f"read_parquet({literal_list(map(exact_path, paths))}, {options})"


class ParquetReading(Reading):
    def _own_columns(self, link: Link) -> Columns:
        return link.columns(f"FROM {read_parquet(each.path for each in self.inputs)}") or []

    def _calls(
        self, link: Link, inputs: Sequence[Input]
    ) -> Iterator[tuple[str, Sequence[str], Sequence[Input]]]:
        call, names = read_parquet(each.path for each in inputs), self.own_names
        if len(inputs) < len(self.inputs):
            names = [name for name, _ in link.columns(f"FROM {call}") or ()]
        yield call, names, inputs
