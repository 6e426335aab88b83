"""The eviction policy that the in-memory caches share."""

import pickle
from concurrent.futures import ThreadPoolExecutor

from skipstone.common.lru import ByteLruCache, LruCache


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


def test_a_byte_cache_evicts_by_size() -> None:
    cache = ByteLruCache[memoryview](10_000)
    for key in "abc":
        cache.put(key, memoryview(bytes(4_000)))
    assert [cache.peek(key) is not None for key in "abc"] == [False, True, True]
    assert cache.get_or_make("huge", lambda: memoryview(bytes(20_000))).nbytes == 20_000
    assert cache.peek("huge") is None


def test_threads_get_their_own_values_and_respect_the_capacity() -> None:
    cache = LruCache[int, int](8)

    def gets_right_values(step: int) -> bool:
        keys = (number * step % 31 for number in range(5_000))
        return all(cache.get_or_make(key, key.__neg__) == -key for key in keys)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(gets_right_values, range(1, 5)))
    assert sum(cache.peek(key) is not None for key in range(31)) == 8
