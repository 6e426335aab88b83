"""What creating a table and creating a view have in common."""

from __future__ import annotations

from skipstone.errors import ProgrammingError
from skipstone.model.definitions import Relation, Table
from skipstone.model.names import fold
from skipstone.model.snapshot import Change, Snapshot


def kind_of(relation: Relation) -> str:
    return "table" if isinstance(relation, Table) else "view"


def removal(snapshot: Snapshot, relations: list[Relation]) -> Change:
    """Takes the relations out of the lake, with their indexes and cubes."""
    ids = [relation.id for relation in relations]
    for relation in relations:
        if isinstance(relation, Table):
            ids += (index.id for index in snapshot.definitions.indexes(relation))
    return Change(undefine=ids, remove_cubes=[c for id_ in ids for c in snapshot.cubes(id_).cubes])


def is_needless(
    snapshot: Snapshot, schema: str, name: str, kind: str, or_replace: bool, if_not_exists: bool
) -> bool:
    """Whether IF NOT EXISTS applies. Raises if the name cannot be had."""
    if fold(schema) not in snapshot.definitions.schemas:
        raise ProgrammingError(f'Schema "{schema}" does not exist.')
    existing = snapshot.definitions.relations.get((fold(schema), fold(name)))
    if existing is None or if_not_exists:
        return existing is not None
    if not or_replace or kind_of(existing) != kind:
        raise ProgrammingError(f'A {kind_of(existing)} named "{existing.name}" already exists.')
    return False


def creation(
    snapshot: Snapshot, new: Relation, or_replace: bool, if_not_exists: bool
) -> Change | None:
    kind = kind_of(new)
    if is_needless(snapshot, new.schema, new.name, kind, or_replace, if_not_exists):
        return None
    existing = snapshot.definitions.relations.get((fold(new.schema), fold(new.name)))
    gone = removal(snapshot, [existing] if existing else [])
    operation = f"CREATE {kind.upper()}"
    return Change(operation, new.id, 0, [new], gone.undefine, remove_cubes=gone.remove_cubes)
