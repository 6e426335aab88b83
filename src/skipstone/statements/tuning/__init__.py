"""Acts on the advisor's proposals: for ADVISE ... APPLY, and for self-tuning.

`advise.py` and `self_tuning.py` have the handlers. Both build through `applier.py`, which commits
an index or view only if `stopwatch.py` shows that it helps.
"""
