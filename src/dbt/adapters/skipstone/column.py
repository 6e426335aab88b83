"""A column, as dbt's macros see it."""

import re
from dataclasses import dataclass

from dbt.adapters.base import Column


@dataclass
class SkipstoneColumn(Column):
    """A column whose `dtype` is its whole type, such as `DECIMAL(6,2)`. Text has no length."""

    @property
    def data_type(self) -> str:
        return str(self.dtype)

    @classmethod
    def string_type(cls, size: int) -> str:
        return "VARCHAR"

    def is_integer(self) -> bool:
        return bool(re.fullmatch(r"(?i)U?(INTEGER|(TINY|SMALL|BIG|HUGE)INT)", self.dtype))

    def is_numeric(self) -> bool:
        return bool(re.fullmatch(r"(?i)(DECIMAL|NUMERIC)(\([\d, ]+\))?", self.dtype))
