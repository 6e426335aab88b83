"""The dbt adapter, which dbt loads for a profile with `type: skipstone`.

Start reading at `macros/materializations/build.sql` in `dbt.include.skipstone`. This package has
what Jinja does badly: connections, a model's config as SQL, and the values of seeds.
"""

from dbt.adapters.base import AdapterPlugin

from dbt.adapters.skipstone.adapter import SkipstoneAdapter
from dbt.adapters.skipstone.credentials import SkipstoneCredentials
from dbt.include.skipstone import PACKAGE_PATH

Plugin = AdapterPlugin(
    adapter=SkipstoneAdapter, credentials=SkipstoneCredentials, include_path=PACKAGE_PATH
)
