"""Whether one filter implies another."""

import pytest
from planner_inputs import BINDINGS, PlainEvaluator, columns, expression, row

from skipstone.plan.expr.predicates import predicate_of
from skipstone.plan.matviews.canonical_form import Canonicalizer
from skipstone.plan.matviews.implication import RangeDnf, overlap

# They have a counterexample to each implication below that is false.
ROWS = """
    (SELECT unnest([NULL, 0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 100]) AS x),
    (SELECT unnest([NULL, 0, 1, 2]) AS y),
    (SELECT unnest([NULL, 'a', 'ab', 'abc', 'ac', 'b']) AS s)
"""


def is_proved(first, second):
    table = columns(x="INTEGER", y="INTEGER", s="VARCHAR")
    boxes = RangeDnf(Canonicalizer(BINDINGS, {}), BINDINGS, PlainEvaluator())
    passes, fails = (predicate_of(expression(each, table)) for each in (first, second))
    return not overlap(boxes.passing(passes), boxes.failing(fails))


def counterexamples(first, second):
    return row(f"SELECT count(*) FROM {ROWS} WHERE ({first}) AND ({second}) IS NOT TRUE")[0]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("x > 10", "x > 5"),
        ("x > 5", "x >= 6"),
        ("x >= 6", "x > 5"),
        ("x > 5.5", "5 < x"),
        ("x = 3", "x BETWEEN 1 AND 3"),
        ("x IN (1, 2)", "x <> 3"),
        ("x BETWEEN 1 AND 2", "x IN (1, 2)"),
        ("x > 1 AND x < 3", "x = 2"),
        ("x = 1", "x IS NOT NULL"),
        ("x IS NULL", "x IS DISTINCT FROM 1"),
        ("NOT (x < 5 OR y = 1)", "x > 3"),
        ("x = 1 AND y = 2", "x = 1 OR y = 1"),
        ("(x = 1 AND y = 1) OR (x = 2 AND y = 2)", "x < 3 AND y > 0"),
        ("x > 10 AND random() < 2", "x > 5"),
        ("x < 1 AND x > 1", "y = 7"),  # no row passes
        ("x * y > 10", "y * x > 5"),
        ("s LIKE 'abc%'", "s LIKE 'ab%'"),
        ("s = 'ab'", "s >= 'a' AND s < 'b'"),
    ],
)
def test_a_true_implication_is_proved(first, second):
    assert counterexamples(first, second) == 0
    assert is_proved(first, second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("x > 5", "x > 10"),
        ("x >= 5", "x > 5"),
        ("x <= 5", "x < 5"),
        ("x > 10", "y > 5"),
        ("x > 10 OR y = 1", "x > 5"),
        ("x > 10", "x > 5 AND y = 1"),
        ("x BETWEEN 1 AND 3", "x IN (1, 3)"),
        ("x > 10 OR x IS NULL", "x > 5"),
        ("x IS DISTINCT FROM 1", "x <> 1"),
        ("y = 1", "x < 5 OR x >= 5"),  # x may be NULL
        ("x = 1", "x NOT IN (2, NULL)"),
        ("x > 10 OR random() < 2", "x > 5"),
        ("x - y > 0", "y - x > 0"),
        ("s LIKE 'ab%'", "s LIKE 'ab%c'"),
        ("s LIKE 'a%'", "s LIKE 'ab%'"),
    ],
)
def test_a_false_implication_is_not_proved(first, second):
    assert counterexamples(first, second) > 0
    assert not is_proved(first, second)


def test_a_filter_with_too_many_boxes_loses_no_row():
    many = " OR ".join(f"x = {n}" for n in range(101))
    assert not is_proved(many, "x < 100")
    assert is_proved(f"({many}) AND y = 1", "y > 0")
