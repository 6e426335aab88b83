"""The measurements, one module for each subject. The parts in `suites` call and report them.

`comparison` is the largest: it runs the same queries on every system.
"""
