from progrip_core.fused.prediction_cache import RunCache


def collect_misses(cache, keys):
    misses = []
    for key in keys:
        assert cache.get_or_compute(key, lambda key=key: misses.append(key) or key.upper()) == key.upper()
    cache.end_run()
    return "".join(misses)


def test_run_cache_repeated_run_has_no_miss_and_another_run_evicts_it():
    cache = RunCache(8)
    assert [collect_misses(cache, keys) for keys in ("abca", "abc", "bd", "abd")] == ["abc", "", "d", "a"]


def test_run_cache_run_above_the_capacity_keeps_its_first_entries():
    cache = RunCache(3)
    assert [collect_misses(cache, "abcde") for _ in range(3)] == ["abcde", "cde", "cde"]
