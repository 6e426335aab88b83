"""The coordinator's side of running stages. `cluster/__init__.py` defines the terms.

`exchange.py` runs a fragment and stores its output. For that, `job.py` sends tasks to workers, as
`scheduler.py` assigns them. `heartbeat.py` keeps the running jobs alive.
"""
