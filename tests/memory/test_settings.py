import pytest

import oakum
from oakum.testing import hog, simulator
from support import isolated

MiB, GiB = 1 << 20, 1 << 30


def rounded(size):
    buffer = oakum.allocate(size)
    used = buffer.device.memory().used
    buffer.free()
    oakum.empty_cache()
    return used


@isolated(memory="80GiB")
def test_naive_and_round_use_mxnets_size_classes():
    oakum.configure(pool="naive")
    sizes = {1: 4096, 10_000: 12_288, 2_097_152: 2_097_152, 2_097_153: 4_194_304}
    assert {size: rounded(size) for size in sizes} == sizes
    oakum.configure(page_size=1000, large_round_size="1MiB")
    assert [rounded(size) for size in (1001, 1_048_000, 1_048_001)] == [2000, 1_048_000, 2 * MiB]

    oakum.configure(pool=" Round ", page_size=None)
    sizes = {
        1: 4096,
        10_000: 16_384,
        1 << 24: 1 << 24,
        104_857_600: 117_440_512,
        17 * GiB + 1: 17 * GiB + 16 * MiB,
    }
    assert {size: rounded(size) for size in sizes} == sizes
    oakum.configure(round_cutoff=20)
    assert rounded(2 * MiB + 1) == 3 * MiB


@isolated
def test_a_miss_below_the_reserve_empties_the_cache_and_is_still_served():
    oakum.configure(pool="naive", reserve="50%")
    oakum.allocate(60 * MiB)
    oakum.allocate(62 * MiB)
    assert oakum.gpu().memory().cached == 122 * MiB
    kept = oakum.allocate(200 * MiB)
    assert (oakum.gpu().memory().used, oakum.gpu().memory().cached) == (kept.size, 0)


@isolated
def test_below_the_reserve_paged_gives_up_only_the_pages_that_the_miss_needs():
    oakum.configure(reserve="100MiB")
    buffers = [oakum.allocate(8 * MiB) for _ in range(12)]
    del buffers[::2]
    with hog(leave="80MiB"):
        buffers.append(oakum.allocate(20 * MiB))
        memory = oakum.gpu().memory()
        assert (memory.free, memory.cached) == (80 * MiB, 28 * MiB)


@isolated(gpus=2, env={"OAKUM_LIMIT": " 25 % ", "OAKUM_POOL": "ROUND", "OAKUM_RESERVE": ""})
def test_a_call_wins_over_a_variable_and_none_undoes_the_call():
    def limits():
        return [gpu.memory().limit for gpu in oakum.gpus()]

    assert rounded(5000) == 8192
    assert limits() == [64 * MiB, 64 * MiB]
    oakum.configure("cuda:1", limit="1.5 mb")
    assert limits() == [64 * MiB, 1536 << 10]
    oakum.configure(limit="none")
    assert limits() == [None, None]
    oakum.configure(limit=None)
    assert limits() == [64 * MiB, 64 * MiB]


@isolated(on="none")
def test_a_bad_setting_is_named_and_changes_nothing():
    for settings, message in [
        ({"pool": "best"}, 'pool must be "paged"'),
        ({"limit": "4 gigs"}, "limit must be a size"),
        ({"limit": "1,5GiB"}, "limit .* comma"),
        ({"limit": "120%"}, "limit .* above 100%"),
        ({"limit": -1}, "limit cannot be negative"),
        ({"limit": 0.8}, "limit must be a whole number"),
        ({"reserve": 5}, 'reserve is 5 bytes.* "5%"'),
        ({"page_size": 16}, "page_size must be from 32 B"),
        ({"page_size": "1%"}, "page_size .* percentage"),
        ({"pool": "round", "page_size": 1000}, "page_size must be a power of two"),
        (
            {"pool": "round", "page_size": "4MiB", "round_cutoff": 21},
            "round_cutoff is 21, and must be at least 22",
        ),
        ({"round_cutoff": 35}, "round_cutoff .* 20 to 34"),
        ({"large_round_size": 0}, "large_round_size must be from 1 B"),
        ({"limt": "1GiB"}, 'Unknown setting "limt"'),
    ]:
        with pytest.raises(ValueError, match=message):
            oakum.configure(**{"limit": "1MiB", **settings})
    assert oakum.cpu().memory().limit is None
    assert rounded(1) == 512


@isolated(env={"OAKUM_LIMIT": "plenty"})
def test_a_bad_variable_is_named_and_a_call_can_mend_it():
    with pytest.raises(ValueError, match=r'OAKUM_LIMIT must be a size .* "plenty"'):
        oakum.allocate(1)
    oakum.configure(limit="8MiB")
    assert rounded(1) == 512


@isolated(driver="no-vmm")
def test_a_gpu_without_virtual_memory_gets_the_naive_pool():
    assert rounded(10_000) == 12_288
    with pytest.raises(ValueError, match="no virtual memory management"):
        oakum.configure(pool="paged")
    assert rounded(10_000) == 12_288
    assert simulator.calls("cuMemCreate") == 0
