"""The adapter's version, which is Skipstone's, in the module where dbt looks for it."""

import skipstone

version = skipstone.__version__
