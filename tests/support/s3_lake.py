"""The `s3_lake` fixture's class: a new bucket behind a proxy, and a lake's settings for it."""

import itertools

from proxies import S3Proxy

import skipstone


class S3Lake:
    """The location of a lake in a new bucket. Its catalog and cache are in a local folder.

    Connections reach the bucket through `proxy`, which records requests and can inject faults.
    `objects`, `get` and `put` bypass the proxy.
    """

    def __init__(self, moto, folder):
        self.moto, self.bucket, self.proxy = moto, moto.new_bucket(), S3Proxy(moto.port)
        self.url, self.cache = f"s3://{self.bucket}/lake", folder / "cache"
        self.options = {
            "catalog": f"sqlite:///{folder}/catalog.db",
            "storage_options": moto.options(self.proxy.url),
            "cache_dir": str(self.cache),
        }
        self._caches = (str(folder / f"cache{number}") for number in itertools.count())

    def connect(self, **options):
        return skipstone.connect(self.url, **self.options | options)

    def connect_cold(self, **options):
        """Connect with a new, empty cache."""
        return self.connect(cache_dir=next(self._caches), **options)

    def objects(self, prefix=""):
        return self.moto.keys(self.bucket, prefix)

    def get(self, key):
        return self.moto.get(self.bucket, key)

    def put(self, key, data):
        """Store an object, and return its URL."""
        self.moto.s3.put_object(Bucket=self.bucket, Key=key, Body=data)
        return f"s3://{self.bucket}/{key}"

    def requests_of(self, action):
        """Call `action`, and return the requests that the proxy answered meanwhile."""
        self.proxy.requests.clear()
        action()
        return list(self.proxy.requests)

    def close(self):
        self.proxy.close()
