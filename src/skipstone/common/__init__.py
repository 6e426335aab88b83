"""Small utilities that any layer may use, and that know nothing of tables.

They cover SQL identifiers, the declaration of stored records, cache eviction, text for people, and
facts about the machine.
"""
