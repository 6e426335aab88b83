"""The write path: transactions, and the rows that they add and delete.

Start with `transaction.py`. A statement's rows are fitted to the table by `coercion.py`, stored by
`row_writer.py`, and handed to the transaction by `upsert.py`, which resolves primary keys if the
table has one. `dml_query.py` first turns UPDATE, DELETE and MERGE into rows to delete and to add.
"""
