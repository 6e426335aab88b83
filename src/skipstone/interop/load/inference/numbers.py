"""Numbers with decimal commas, or with their thousands set apart."""

from __future__ import annotations

from collections.abc import Collection, Set

from skipstone.interop.load.inference.value_profile import ABSENT, ValueKinds
from skipstone.interop.load.options import how_to_give
from skipstone.sql.quoting import literal

_EITHER = ABSENT | ValueKinds.INTEGER | ValueKinds.ONE_POINT | ValueKinds.ONE_COMMA
_PROOF = {".": ValueKinds.FRACTION | ValueKinds.GROUPED_FRACTION, ",": ValueKinds.COMMA_FRACTION}
_FORMS = {
    ".": _EITHER | _PROOF["."] | ValueKinds.COMMAS,
    ",": _EITHER | _PROOF[","] | ValueKinds.POINTS,
}
_IS_FRACTION = {".": _PROOF["."] | ValueKinds.ONE_POINT, ",": _PROOF[","] | ValueKinds.ONE_COMMA}
_THOUSAND = {".": ValueKinds.ONE_COMMA, ",": ValueKinds.ONE_POINT}
_NUMBERS = _FORMS["."] | _FORMS[","]

PLAIN_NUMBERS = ABSENT | ValueKinds.INTEGER | ValueKinds.FRACTION | ValueKinds.ONE_POINT
"""Those that SQL reads as they are spelled."""

HOW_TO_SETTLE = f"Give {how_to_give('decimal_separator', ',', '.')}"


class DecimalMarks:
    """A value such as 1,5 shows its column's mark. Where none does, the other columns may."""

    def __init__(
        self, columns: Collection[ValueKinds], delimiters: Set[str], given: str | None
    ) -> None:
        self._given, self._delimiters = given, delimiters
        numbers = [looks for looks in columns if looks in _NUMBERS]
        self._seen = {mark for mark in _PROOF if any(each & _PROOF[mark] for each in numbers)}

    def mark_for(self, looks: ValueKinds, is_whole: bool = False) -> str | None:
        """None if the column does not hold numbers with one mark, or if it is in doubt."""
        fitting = [mark for mark, forms in _FORMS.items() if looks in forms]
        has_semicolons, all_have = ";" in self._delimiters, self._delimiters == {";"}
        if self._given in fitting:
            return self._given
        for mark in (mark for mark in fitting if looks & _PROOF[mark]):
            # One stray value must not make the others a thousand times larger.
            is_usual = all_have if mark == "," else not has_semicolons
            return mark if is_usual or not looks & _THOUSAND[mark] else None
        if looks in ABSENT | ValueKinds.INTEGER | ValueKinds.ONE_POINT:
            may_be_thousands = "," in self._seen or (is_whole and has_semicolons)
            return None if ValueKinds.ONE_POINT in looks and may_be_thousands else "."
        is_usual = len(self._delimiters) == 1 and (
            self._seen == {","} or (all_have and not self._seen)
        )
        is_fraction = looks in ABSENT | ValueKinds.INTEGER | ValueKinds.ONE_COMMA and not is_whole
        return "," if is_usual and is_fraction else None


def is_ambiguous(looks: ValueKinds) -> bool:
    """For a column that has no mark: whether giving one would make it numbers."""
    return any(looks in forms for forms in _FORMS.values()) and ValueKinds.POINTS not in looks


def type_for(looks: ValueKinds, mark: str) -> str:
    return "DOUBLE" if looks & _IS_FRACTION[mark] else "BIGINT"


def plain_number(text: str, looks: ValueKinds, mark: str) -> str:
    """The text as SQL spells a number. One that is no such number stays as it is."""
    if mark == "." and looks in PLAIN_NUMBERS:
        return text
    apart = "." if mark == "," else ","
    pattern = f"[+-]?([0-9]+|[0-9]{{1,3}}([{apart}][0-9]{{3}})+)([{mark}][0-9eE+-]+)?"
    plain = f"replace(replace({text}, '{apart}', ''), ',', '.')"
    return f"CASE WHEN regexp_full_match({text}, {literal(pattern)}) THEN {plain} ELSE {text} END"


def among_numbers(looks: ValueKinds) -> ValueKinds:
    """Without the values that are no numbers, which are faults of their own rows."""
    return looks & _NUMBERS
