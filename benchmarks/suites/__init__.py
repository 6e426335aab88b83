"""The parts that `run.py --only` can name, in three suites.

A part is a function of the command line's arguments and of an empty work folder. It takes its
measurements through `cases`, prints any detailed tables, and returns its rows of the final table.
Each suite lists its parts in `PARTS`. The name of a function is its name on the command line.
"""
