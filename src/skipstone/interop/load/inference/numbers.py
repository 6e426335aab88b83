"""Reads numbers that have a decimal comma, or their thousands set apart.

A column's *mark* is its decimal separator, "." or ",". It is chosen from the kinds of value that
the column has. Where 1,234 could be a thousand or a fraction, and nothing shows which, there is
none.
"""

from __future__ import annotations

from collections.abc import Collection, Set

from skipstone.interop.load.inference.value_profile import ABSENT, ValueKinds
from skipstone.interop.load.options import how_to_give
from skipstone.sql.quoting import literal

_EITHER = ABSENT | ValueKinds.INTEGER | ValueKinds.ONE_POINT | ValueKinds.ONE_COMMA
# By mark: the kinds that prove it, and below, all the kinds that a column with it may have.
_PROOF = {".": ValueKinds.FRACTION | ValueKinds.GROUPED_FRACTION, ",": ValueKinds.COMMA_FRACTION}
_FORMS = {
    ".": _EITHER | _PROOF["."] | ValueKinds.COMMAS,
    ",": _EITHER | _PROOF[","] | ValueKinds.POINTS,
}
_IS_FRACTION = {".": _PROOF["."] | ValueKinds.ONE_POINT, ",": _PROOF[","] | ValueKinds.ONE_COMMA}
_THOUSAND = {".": ValueKinds.ONE_COMMA, ",": ValueKinds.ONE_POINT}
_NUMBERS = _FORMS["."] | _FORMS[","]

PLAIN_NUMBERS = ABSENT | ValueKinds.INTEGER | ValueKinds.FRACTION | ValueKinds.ONE_POINT
"""The kinds of number that SQL reads as they are spelled."""

HOW_TO_SETTLE = f"Give {how_to_give('decimal_separator', ',', '.')}"


class DecimalMarks:
    """Decides for each column of a load whether its decimal mark is a point or a comma.

    A value such as 1,5 shows its column's mark, but 1,234 does not. Where no value of a column
    does, the other columns and the delimiter may. `is_lone` says that the files are lines of
    one value, which show no delimiter.
    """

    def __init__(
        self,
        columns: Collection[ValueKinds],
        delimiters: Set[str],
        given: str | None,
        is_lone: bool,
    ) -> None:
        self._given, self._delimiters = given, delimiters
        # Where commas are decimal marks, a file has another delimiter, or needs none.
        self._may_have_commas = delimiters != {","} or is_lone
        numbers = [kinds for kinds in columns if kinds in _NUMBERS]
        self._seen = {mark for mark in _PROOF if any(each & _PROOF[mark] for each in numbers)}

    def mark_for(self, kinds: ValueKinds, is_whole: bool = False) -> str | None:
        """Return a column's mark. None if it is ambiguous, or the values are no numbers.

        `is_whole` says that the column is to fill integers.
        """
        fitting = [mark for mark, forms in _FORMS.items() if kinds in forms]
        has_semicolons, all_have = ";" in self._delimiters, self._delimiters == {";"}
        if self._given in fitting:
            return self._given
        for mark in (mark for mark in fitting if kinds & _PROOF[mark]):
            # One stray value must not make the others a thousand times larger.
            is_usual = all_have if mark == "," else not has_semicolons
            return mark if is_usual or not kinds & _THOUSAND[mark] else None
        if kinds in ABSENT | ValueKinds.INTEGER | ValueKinds.ONE_POINT:
            is_mixed = self._may_have_commas and ValueKinds.INTEGER in kinds
            is_open = is_mixed or (has_semicolons and "." not in self._seen)
            may_be_thousands = "," in self._seen or (is_whole and has_semicolons) or is_open
            return None if ValueKinds.ONE_POINT in kinds and may_be_thousands else "."
        is_usual = len(self._delimiters) == 1 and (
            self._seen == {","} or (all_have and not self._seen)
        )
        is_fraction = kinds in ABSENT | ValueKinds.INTEGER | ValueKinds.ONE_COMMA and not is_whole
        return "," if is_usual and is_fraction else None


def is_ambiguous(kinds: ValueKinds) -> bool:
    """Whether a column that has no mark would be numbers if the user gave one."""
    return any(kinds in forms for forms in _FORMS.values()) and ValueKinds.POINTS not in kinds


def type_for(kinds: ValueKinds, mark: str) -> str:
    return "DOUBLE" if kinds & _IS_FRACTION[mark] else "BIGINT"


def plain_number(text: str, kinds: ValueKinds, mark: str) -> str:
    """Return SQL for the text as SQL spells a number. Any other text stays as it is."""
    if mark == "." and kinds in PLAIN_NUMBERS:
        return text
    apart = "." if mark == "," else ","
    pattern = f"[+-]?([0-9]+|[0-9]{{1,3}}([{apart}][0-9]{{3}})+)([{mark}][0-9eE+-]+)?"
    plain = f"replace(replace({text}, '{apart}', ''), ',', '.')"
    return f"CASE WHEN regexp_full_match({text}, {literal(pattern)}) THEN {plain} ELSE {text} END"


def among_numbers(kinds: ValueKinds) -> ValueKinds:
    """Return only the kinds that are numbers. Any other value is rejected in its own row."""
    return kinds & _NUMBERS
