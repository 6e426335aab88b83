"""Virtual warehouses: runs large queries and builds on worker processes, using Ray.

The process that holds the connection is the coordinator. Only it plans, uses the catalog and
commits. Workers read and write files. The words are those of Trino and Spark:

- A job is one query or build on a warehouse.
- A fragment is a piece of a plan, as SQL, that needs no exchange of rows between workers.
- A stage is one run of a fragment.
- A split is the smallest share of a fragment's input, such as one file.
- A task is some splits of one stage, sent to one worker.
- A shuffle stores a stage's output in partitions, which become the next stage's splits. These have
  nothing to do with the partitions of a table.

Start with `warehouse_executor.py`, which the lower layers offer their work to. Then follow a query
through `query/distributed_query.py`, or a build through `build_input.py`.
"""
