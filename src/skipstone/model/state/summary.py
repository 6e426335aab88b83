"""What a summary index knows of one cube."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Summary:
    """Its file has `size` bytes, and is in the folder `id`. It goes when its cube does.

    It knows rows by their positions in the cube's files, dead ones too, so no write outdates it.
    """

    id: str
    table_id: str
    index_id: str
    cube_id: str
    size: int
