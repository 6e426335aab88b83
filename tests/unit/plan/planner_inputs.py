"""Makes the planner's inputs from plain values: expressions from SQL, and cubes from bounds.

There is no lake and no file. An in-memory DuckDB parses the SQL, and is the tests' oracle.
"""

import json
from functools import cache
from itertools import count

import duckdb
import numpy as np

from skipstone.model.schema.definitions import Column
from skipstone.model.state.cube import Cube, CubeSet, DataFile, Manifest
from skipstone.model.values.expression_settings import ExpressionSettings
from skipstone.model.values.types import SqlType
from skipstone.model.values.zone_maps import ColumnStats, ColumnStatsArray, ZoneMap
from skipstone.plan.expr.constants import Bindings, parse_constant
from skipstone.plan.expr.expressions import ExprBuilder, substituted
from skipstone.plan.expr.parameterize import SourceText
from skipstone.plan.expr.predicates import predicate_of
from skipstone.plan.pruning.predicate_binding import PredicateBinder

_PARSE = "SELECT json_serialize_sql(?, skip_null := true, skip_empty := true, skip_default := true)"
_cube_numbers = count()


@cache
def database():
    connection = duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})
    connection.execute("SET TimeZone = 'Europe/Berlin'")
    return connection


def row(query):
    return database().execute(query).fetchone()


def type_of_query(query):
    [type_] = database().sql(query).types
    return SqlType(type_.id, str(type_))


@cache
def sql_type(text):
    return type_of_query(f"SELECT CAST(NULL AS {text})")


def _evaluate(expressions, _params):
    return [row(f"SELECT typeof({each}), CAST({each} AS VARCHAR)") for each in expressions]


BINDINGS = Bindings([], None, _evaluate)


class PlainEvaluator:
    """As much of the planner's Evaluator as comparisons need."""

    expr_settings = ExpressionSettings()

    def type_of(self, sql, types, _params):
        nulls = ", ".join(f"CAST(NULL AS {each.text}) AS {name}" for name, each in types.items())
        return type_of_query(f"SELECT {sql} FROM (SELECT {nulls})")


def columns(**types):
    """Return columns of these names and types, with ids from 1."""
    return tuple(
        Column(id_, name, name, sql_type(text)) for id_, (name, text) in enumerate(types.items(), 1)
    )


def expression(sql, table_columns=()):
    query = f"SELECT {sql}"
    tree = json.loads(database().execute(_PARSE, [query]).fetchone()[0])
    [node] = tree["statements"][0]["node"]["select_list"]
    source = SourceText(query)
    builder = ExprBuilder(lambda each: parse_constant(each, source), lambda name: name != "random")
    return substituted(builder.read(node), {(each.name,): each for each in table_columns}.get)


def condition(sql, table_columns):
    """Return the pruning condition of a filter."""
    binder = PredicateBinder(CubeSet(), [], BINDINGS, PlainEvaluator())
    return binder.bind(predicate_of(expression(sql, table_columns)))


def stats(*values):
    """Return the statistics of a block that has these sort keys, with None for NULL."""
    keys = [each for each in values if each is not None]
    return ColumnStats(min(keys, default=None), max(keys, default=None), None in values, bool(keys))


class Cubes:
    """Makes cubes, and serves their manifests. `loaded` lists the cubes that were asked for."""

    def __init__(self):
        self.loaded = []
        self._manifests = {}

    def load(self, cube):
        self.loaded.append(cube)
        return self._manifests[cube.id]

    def make(self, values, *, layout="t", first_row=0, rows=100, per_file=None, size=1000):
        """Return a cube whose blocks each have `rows` rows, and `size` bytes in each column.

        Args:
            values: By column id, the sort keys that occur in each block.
            per_file: The number of blocks in a file. By default there is one file.
        """
        blocks = len(next(iter(values.values())))
        per_file = per_file or blocks
        files = [
            DataFile(f"file {at // per_file}", min(per_file, blocks - at) * rows, 0, at * rows)
            for at in range(0, blocks, per_file)
        ]
        whole = {
            id_: stats(*(key for block in each for key in block)) for id_, each in values.items()
        }
        cube = Cube(
            f"cube {next(_cube_numbers)}", "t", layout, first_row, first_row + blocks * rows, 1,
            True, blocks * rows, 0, len(files), blocks, whole, blocks * rows,
        )  # fmt: skip
        bounds = {
            id_: ColumnStatsArray.from_stats([stats(*block) for block in each])
            for id_, each in values.items()
        }
        self._manifests[cube.id] = Manifest(
            files,
            ZoneMap(blocks, bounds.get),
            np.arange(blocks) // per_file,
            np.full(blocks, rows),
            lambda _column_id: np.full(blocks, size),
        )
        return cube
