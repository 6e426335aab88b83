"""Handlers of the statements that operate a lake, one module for each subject.

They cover settings, compaction, time travel and vacuum, the advisor, warehouses, usage, encryption
keys and publishing. Most handlers only check their statement, and call into `maintain` or
`catalog`. A statement that makes commits of its own cannot run inside a transaction.
"""
