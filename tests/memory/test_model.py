"""Seeded random use of the pools, against a simple model, on a GPU whose streams lag behind."""

import itertools
import random

import pytest

import oakum
from oakum import _native
from oakum.testing import hog, simulator
from support import driver, isolated

MiB = 1 << 20
LIMIT = 64 * MiB
MARK = 64


class Model:
    """A block is marked by its stream when it is made, and that stream copies the marks out when it is freed.

    The streams run late, so memory that is reused too early, or twice, shows as a wrong mark.
    """

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.streams = [0, *(driver.create_stream() for _ in range(3))]
        self.live = []
        self.log, self.expected = driver.allocate(MiB), bytearray()

    def allocate(self):
        stream, size = self.rng.choice(self.streams), MARK + int(2 ** self.rng.uniform(0, 24))
        try:
            buffer = oakum.allocate(size, stream=stream)
        except oakum.OutOfMemory:
            assert self.live
            return self.free()
        for other, _, _ in self.live:
            assert buffer.ptr + size <= other.ptr or other.ptr + other.size <= buffer.ptr
        byte = self.rng.randrange(1, 256)
        for address in self.marks(buffer):
            driver.fill(address, byte, MARK, stream)
        self.live.append((buffer, stream, byte))

    def free(self):
        if not self.live:
            return
        buffer, stream, byte = self.live.pop(self.rng.randrange(len(self.live)))
        reader = self.rng.choice([stream, stream, self.rng.choice(self.streams)])
        if reader != stream:
            driver.call("cuStreamWaitEvent", reader, driver.record_event(stream), 0)
            buffer.record_stream(reader)
        self.copy_out(buffer, reader, byte)
        buffer.free()

    def copy_out(self, buffer, stream, byte):
        for address in self.marks(buffer):
            driver.copy(self.log + len(self.expected), address, MARK, stream)
            self.expected += bytes([byte]) * MARK

    def marks(self, buffer):
        return buffer.ptr, buffer.ptr + buffer.size - MARK

    def lag(self):
        simulator.hold(self.rng.choice(self.streams), until_awaited=True)

    def replace_stream(self):
        """Its blocks are freed after its death, with their work still queued."""
        stream = self.streams.pop(self.rng.randrange(1, len(self.streams)))
        orphans = [entry for entry in self.live if entry[1] == stream]
        self.live = [entry for entry in self.live if entry[1] != stream]
        for buffer, _, byte in orphans:
            self.copy_out(buffer, stream, byte)
        driver.destroy_stream(stream)
        self.streams.append(driver.create_stream())

    def step(self):
        actions = [
            self.allocate,
            self.free,
            self.lag,
            self.replace_stream,
            simulator.release_all,
            oakum.empty_cache,
        ]
        self.rng.choices(actions, [50, 40, 15, 2, 1, 1])[0]()

    def check(self, kind):
        _native.check_pool(0)
        used, cached, peak = _native.pool_memory(0)
        asked = sum(buffer.size for buffer, _, _ in self.live)
        assert asked <= used <= peak <= LIMIT
        assert used + cached <= LIMIT
        if kind == "paged":
            assert used == sum(-(-buffer.size // 512) * 512 for buffer, _, _ in self.live)
            assert simulator.live("bytes") == used + cached + MiB


@pytest.mark.parametrize("kind", ["paged", "naive", "round", "none"])
@isolated
def test_no_overlap_no_leak_and_no_early_reuse(kind):
    run_model(kind, range(6 if kind == "paged" else 2))


@pytest.mark.parametrize("kind", ["paged", "round"])
@isolated(driver="old")
def test_the_same_holds_on_a_driver_without_context_fences(kind):
    run_model(kind, range(2))


def run_model(kind, seeds):
    driver.use()
    oakum.configure(pool=kind, limit=LIMIT)
    for seed in seeds:
        print("seed", seed)
        model = Model(seed)
        for _ in range(1500):
            model.step()
            model.check(kind)
        while model.live:
            model.free()
        driver.synchronize()
        assert driver.read(model.log, len(model.expected)) == model.expected
        driver.free(model.log)
        oakum.empty_cache()
        assert simulator.live("bytes") == simulator.live("reservations") == 0


@pytest.mark.parametrize("kind", ["paged", "naive"])
@pytest.mark.parametrize("error", [2, 999])
@isolated
def test_a_failed_driver_call_leaves_the_pool_as_it_was(kind, error):
    driver.use()
    oakum.configure(pool=kind, limit="32MiB")
    stream = driver.create_stream()
    failures = 0
    for nth in itertools.count(1):
        kept = [oakum.allocate(4 * MiB) for _ in range(6)][::2]
        for number, buffer in enumerate(kept):
            buffer.write(bytes([number]) * 512)
        before = _native.pool_memory(0)

        simulator.fail(nth=nth, error=error)
        try:
            oakum.allocate(18 * MiB, stream=stream)  # Needs idle pages and new ones.
            failed = False
        except (oakum.OakumError, ValueError):
            failed = True
        if simulator.clear_failures():
            break

        _native.check_pool(0)
        used, cached, _ = _native.pool_memory(0)
        assert simulator.live("bytes") == used + cached
        assert used == before[0]
        if failed and kind == "paged":
            assert cached == before[1]
        failures += failed
        assert [buffer.read(512) for buffer in kept] == [bytes([number]) * 512 for number in range(3)]
        oakum.allocate(18 * MiB, stream=stream).write(bytes(18 * MiB))
        del kept, buffer
        oakum.empty_cache()
        assert simulator.live("bytes") == 0
    assert failures >= 5


@pytest.mark.whole_card
@isolated(on=("simulator", "gpu"))
def test_a_full_card_costs_the_pool_nothing_that_it_had():
    kept = oakum.allocate(32 * MiB)
    oakum.allocate(32 * MiB)
    with hog(leave="16MiB"):
        with pytest.raises(
            oakum.OutOfMemory, match=r"Cannot allocate 128\.0 MiB on cuda:0: 32\.0 MiB is in use"
        ):
            oakum.allocate(128 * MiB)
        assert _native.pool_memory(0)[:2] == (kept.size, 32 * MiB)
        assert oakum.allocate(40 * MiB).size == 40 * MiB
