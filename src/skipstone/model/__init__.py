"""The plain values that describe a lake. Every layer shares them, and none does I/O.

A lake is a catalog and its Parquet files. At any one version it is organized like this:

    snapshot            a consistent state of all tables
      table             its definition, a write-ahead log, and deletion vectors
        layout          one physical order of the rows: the table's own, or a copy's
          cube          an immutable sorted run, for one range of row ids and one partition
            file        Parquet
              block     a row group, with min/max statistics
            summary     a data-skipping index over one cube of the table's own layout

Rows and files never change. Each row gets an id when it is committed, and the ids rise within a
table. A delete records the row's id in a deletion vector, and an update is a delete and an insert.
Replacing all of a table's rows starts a new generation, in which ids count from 0 again.

`schema` holds what users define, `state` what a lake contains at one version, and `values` the
types and statistics that both use. Start with `state/snapshot.py` and `state/cube.py`.
"""
