"""The promises that every kind of pool keeps, on every device. A new kind joins by being named here."""

import random
import threading

import pytest

import oakum
from oakum import _native
from support import driver, isolated

MiB = 1 << 20
KINDS = ["paged", "naive", "round", "none"]


def each_pool(test):
    """Runs ``test(device, kind)`` for every kind, in one process a machine, and checks that nothing leaks."""

    def run():
        for device in (oakum.cpu(), oakum.gpu()):
            for kind in KINDS:
                print(device, kind)
                oakum.configure(device, pool=kind, limit=None)
                test(device, kind)
                _native.check_pool(device._ordinal)
                device.empty_cache()
                assert (device.memory().used, device.memory().cached) == (0, 0)

    run.__name__, run.__module__ = test.__name__, test.__module__
    return isolated(on=("simulator", "gpu"))(run)


@each_pool
def test_blocks_are_aligned_apart_and_keep_their_contents(device, kind):
    rng = random.Random(1)
    live = {}
    for step in range(300):
        if len(live) > 12:
            buffer = rng.choice(list(live))
            assert buffer.read() == live.pop(buffer)
        buffer = oakum.allocate(int(2 ** rng.uniform(0, 22)), device)
        live[buffer] = bytes([step % 251]) * buffer.size
        buffer.write(live[buffer])
        assert buffer.ptr % 512 == 0
        assert buffer.device == device
    assert all(buffer.read() == contents for buffer, contents in live.items())


@each_pool
def test_used_and_peak_follow_the_live_blocks(device, kind):
    first, second = oakum.allocate(16 * MiB, device), oakum.allocate(32 * MiB, device)
    assert device.memory().used == 48 * MiB
    first.free()
    del second
    memory = device.memory()
    assert (memory.used, memory.peak) == (0, 48 * MiB)
    assert memory.cached == (0 if kind == "none" else 48 * MiB)
    assert device.empty_cache() == memory.cached


@each_pool
def test_emptying_the_cache_leaves_live_data(device, kind):
    buffers = [oakum.allocate(4 * MiB, device) for _ in range(6)]
    del buffers[::2]
    for number, buffer in enumerate(buffers):
        buffer.write(bytes([number + 1]) * buffer.size)
    device.empty_cache()
    assert device.memory().cached == 0
    assert [set(buffer.read()) for buffer in buffers] == [{1}, {2}, {3}]


@each_pool
def test_the_limit_binds_live_and_cached_memory_together(device, kind):
    oakum.configure(device, limit="32MiB")
    for size in (2, 8, 4, 16, 32):
        buffers = [oakum.allocate(size * MiB, device) for _ in range(32 // size)]
        with pytest.raises(oakum.OutOfMemory, match=r"32\.0 MiB is in use under a limit of 32\.0") as raised:
            oakum.allocate(1, device)
        assert type(raised.value) is oakum.OutOfMemory
        assert raised.value.device == str(device)
        del buffers
        assert device.memory().cached <= 32 * MiB
    with pytest.raises(oakum.TooLarge, match=r"33\.0 MiB .* limit is 32\.0 MiB"):
        oakum.allocate(33 * MiB, device)


@each_pool
def test_a_lowered_limit_binds_what_was_cached_before(device, kind):
    buffers = [oakum.allocate(8 * MiB, device) for _ in range(4)]
    oakum.configure(device, limit="16MiB")
    buffers.pop()
    with pytest.raises(oakum.OutOfMemory):
        oakum.allocate(8 * MiB, device)
    del buffers[1:]
    buffers.append(oakum.allocate(8 * MiB, device))
    assert device.memory().used + device.memory().cached == 16 * MiB


@each_pool
def test_blocks_outlive_a_change_of_pool(device, kind):
    oakum.configure(device, limit="16MiB")
    old = oakum.allocate(16 * MiB, device)
    old.write(b"kept")
    oakum.configure(device, pool="naive" if kind == "paged" else "paged")
    assert old.read(4) == b"kept"
    del old
    assert oakum.allocate(16 * MiB, device).size == 16 * MiB


@each_pool
def test_any_thread_may_free(device, kind):
    buffers = [oakum.allocate(MiB, device) for _ in range(8)]
    threads = [threading.Thread(target=buffer.free) for buffer in buffers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert device.memory().used == 0


@each_pool
def test_bad_input_is_refused_and_leaves_the_pool_usable(device, kind):
    for size, message in [
        (-1, "negative"),
        (1 << 70, "more than any machine"),
        ("lots", "size such as"),
        (0.5, "whole"),
    ]:
        with pytest.raises(ValueError, match=message):
            oakum.allocate(size, device)
    for size in (None, True, b"4"):
        with pytest.raises(TypeError, match="size must be"):
            oakum.allocate(size, device)
    with pytest.raises(oakum.TooLarge, match="in all"):
        oakum.allocate(1 << 62, device)

    buffer = oakum.allocate(" 1 kb ", device)
    for beyond in (
        lambda: buffer.write(b"ab", 1023),
        lambda: buffer.read(1025),
        lambda: buffer.read(0, 1025),
    ):
        with pytest.raises(ValueError, match="buffer of 1024 bytes"):
            beyond()
    buffer.free()
    for use in (buffer.free, buffer.read, lambda: buffer.ptr, lambda: buffer.write(b""), buffer.__dlpack__):
        with pytest.raises(ValueError, match="freed"):
            use()
    assert oakum.allocate(0, device).read() == b""
    assert len(oakum.allocate(1e3, device).read()) == 1000


@isolated(on=("simulator", "gpu"))
def test_paged_memory_is_not_stranded_between_live_blocks():
    oakum.configure(limit="128MiB")
    buffers = [oakum.allocate(8 * MiB) for _ in range(16)]
    del buffers[::2]
    for number, buffer in enumerate(buffers):
        buffer.write(bytes([number]) * buffer.size)
    large = oakum.allocate(64 * MiB)
    large.write(b"\xff" * large.size)
    assert [set(buffer.read()) for buffer in buffers] == [{number} for number in range(8)]


@isolated
def test_the_last_gaps_serve_any_size_and_stream():
    driver.use()
    oakum.configure(limit="4MiB")
    buffers = [oakum.allocate(3 * MiB)]
    buffers += [oakum.allocate(MiB // 4, stream=driver.create_stream()) for _ in range(4)]
    assert oakum.gpu().memory().used == 4 * MiB
    assert len({buffer.ptr for buffer in buffers}) == 5
    _native.check_pool(0)


@isolated(memory="4GiB")
def test_an_old_spike_does_not_slow_the_pool_once_its_cache_is_emptied():
    from oakum.testing import simulator

    def extents_made_for(size):
        before = simulator.calls("cuMemCreate")
        oakum.allocate(size)
        oakum.empty_cache()
        return simulator.calls("cuMemCreate") - before

    fresh = extents_made_for("1GiB")
    assert extents_made_for("3.9GiB") > 4 * fresh
    assert extents_made_for("1GiB") == fresh


@isolated
def test_the_fast_path_makes_no_driver_call():
    from oakum.testing import simulator

    sizes = [1, 4096, 100_000, 3 * MiB]
    for size in sizes:
        oakum.allocate(size)
    calls = simulator.calls()
    for size in sizes * 100:
        oakum.allocate(size)
    assert simulator.calls() == calls


@isolated(gpus=2)
def test_work_for_gpu_1_makes_no_context_on_gpu_0():
    from oakum.testing import simulator

    for kind in KINDS:
        oakum.configure(1, pool=kind)
        buffers = [oakum.allocate(MiB, 1), oakum.allocate(MiB, 1, pinned=True)]
        thread = threading.Thread(target=buffers.clear)
        thread.start()
        thread.join()
        oakum.empty_cache()
    assert simulator.live("contexts_made", 0) == 0
    assert simulator.live("bytes", 1) == simulator.live("pinned_bytes") == 0
