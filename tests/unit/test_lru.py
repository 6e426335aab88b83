"""The eviction policy that the in-memory caches share."""

import pickle

from skipstone.common.lru import LruCache


def test_the_least_recently_used_entry_is_dropped() -> None:
    cache = LruCache[str, int](2)
    cache.put("a", 1)
    cache.put("b", 2)
    cache.get("a")
    cache.peek("b")
    cache.put("c", 3)
    cache.put("c", 4)
    assert [cache.peek(key) for key in "abc"] == [1, None, 4]


def test_none_is_cached_until_the_cache_is_cleared() -> None:
    cache, calls = LruCache[str, None](1), list[int]()
    for _ in range(2):
        cache.get_or_make("a", lambda: calls.append(1))
        cache.get_or_make("a", lambda: calls.append(2))
        cache.clear()
    assert calls == [1, 1]


def test_a_cache_is_unpickled_empty() -> None:
    cache = LruCache[str, int](2)
    cache.put("a", 1)
    copy = pickle.loads(pickle.dumps(cache))
    assert (copy.capacity, copy.peek("a"), cache.peek("a")) == (2, None, 1)
