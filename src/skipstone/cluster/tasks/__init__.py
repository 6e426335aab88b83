"""What travels between the coordinator and the workers: tasks, their inputs and their output.

`cluster/__init__.py` defines the terms. Start with `fragments.py` and `tasks.py`. These classes are
pickled by name, so renaming or moving one needs a new protocol number in `workers/worker_pool.py`.
"""
