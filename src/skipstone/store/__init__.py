"""The lake's files: on a disk or in S3, cached, and encrypted if the lake is.

Start with `store.py`, the interface that tables use. `direct_store.py` implements it for a local
lake that is not encrypted, and `staged_store.py` for all others. Below those, `backend/` stores
bytes, `crypto/` encrypts them, and `spill/` provides temporary space. `config.py` assembles these
from the arguments of `connect`.

The package also has what all higher layers need in order to survive forks (`forks.py`) and to be
interrupted (`interrupts.py`).
"""
