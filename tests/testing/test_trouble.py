"""``hog``, ``fault``, ``stall`` and ``contexts``."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import oakum
from oakum.testing import contexts, fault, hog, simulator, stall
from support import driver, isolated
from support.driver import PAGE, refusal

MIB = 1 << 20


@pytest.mark.whole_card
@isolated(on=("simulator", "gpu"))
def test_hog_leaves_what_it_is_asked_to_and_gives_the_rest_back():
    driver.use()
    with hog(leave="64 MiB"):
        free = driver.free_memory()
        print(f"{free / MIB} MiB free")
        assert 62 * MIB <= free < 68 * MIB
        assert refusal("cuMemAlloc_v2", ..., 128 * MIB) == 2
        driver.free(driver.allocate(32 * MIB))
        assert oakum.current().memory().used == 0
    driver.free(driver.allocate(128 * MIB))


@isolated(on=("simulator", "gpu"))
def test_stall_occupies_the_default_stream_and_fault_kills_the_context():
    assert contexts() == []
    driver.use()
    assert contexts() == [0]
    stall(0)
    with ThreadPoolExecutor(1) as thread:
        start = time.monotonic()
        stalling = thread.submit(stall, 0.5)
        driver.wait_until(lambda: stalling.done() or refusal("cuStreamQuery", driver.LEGACY) == 600)
        assert not stalling.done(), stalling.exception()
        stalling.result()
    assert time.monotonic() - start > 0.49

    with pytest.raises(oakum.ContextLost, match=r"cuda:0.*CUDA_ERROR_ILLEGAL_ADDRESS") as caught:
        fault()
    assert caught.value.device == "cuda:0"
    assert refusal("cuMemAlloc_v2", ..., 256) == 700
    with pytest.raises(oakum.ContextLost):
        stall(0)


@isolated(gpus=2)
def test_trouble_comes_to_the_current_gpu_alone():
    oakum.set_default("cuda:1")
    with hog(leave="25%"):
        assert (contexts(), simulator.live("bytes", 1)) == ([1], 192 * MIB)
        with hog(leave="50%"):
            assert simulator.live("bytes", 1) == 192 * MIB
    stall(0)
    assert (contexts(), driver.current_device()) == ([], None)
    with pytest.raises(oakum.ContextLost, match="cuda:1"):
        fault()
    assert (contexts(), simulator.live("contexts_made", 0)) == ([1], 0)


@isolated
def test_hog_takes_smaller_pieces_when_a_large_one_is_refused():
    driver.use()
    simulator.fail("cuMemAlloc")
    with hog(leave=PAGE):
        assert driver.free_memory() == PAGE


@isolated
def test_hog_gives_back_on_an_error_and_does_not_hide_a_fault():
    driver.use()
    with pytest.raises(KeyError), hog():
        raise KeyError
    assert driver.free_memory() == 256 * MIB
    with pytest.raises(oakum.ContextLost, match="cuStreamSynchronize"), hog():
        fault()


@isolated
def test_bad_arguments_are_named_and_make_no_context():
    for seconds in (-1, math.nan, math.inf, "1", True, None):
        with pytest.raises(ValueError, match="seconds must be"):
            stall(seconds)
    for leave in (-1, "plenty", None):
        with pytest.raises(ValueError, match="leave"), hog(leave):
            pass
    assert simulator.live("contexts_made") == 0


@isolated(on="none")
def test_with_no_gpu_the_helpers_point_to_the_simulator():
    assert contexts() == []
    for helper in (fault, lambda: stall(0), hog().__enter__):
        with pytest.raises(oakum.NoDevice, match=r"python -m oakum\.testing"):
            helper()
