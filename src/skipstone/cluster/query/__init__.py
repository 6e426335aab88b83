"""Runs a query on a warehouse's workers. `cluster/__init__.py` defines the terms.

Start with `distributed_query.py`. It gets a plan from `optimizer.py`, and has `fragmenter.py` cut
that into stages. `joins.py` and `aggregates.py` distribute those two operators.
"""
