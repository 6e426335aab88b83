"""The kinds of index, one to a module, and the interface that they share with plug-ins.

A kind either orders the rows of a copy (`sorted`, `zorder`, `kdtree`), or builds summaries by which
a query skips files and blocks (`bloom`, `ngram`, `compact`, `bitmap`). Nothing here does I/O.

Start with `handler.py`, the interface. `registry.py` finds a kind by its name.
"""
