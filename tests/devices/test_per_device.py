"""``@per_device``."""

import os
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import oakum
from oakum.devices import copies
from support import driver, isolated


class Model:
    def __init__(self, device):
        self.device, self.itself = device, self  # A cycle, as real models have.
        self.weights = oakum.allocate("1MiB")


@isolated(gpus=2)
def test_each_device_gets_one_object_built_on_it():
    model = oakum.per_device(lambda device: (device, driver.current_device(), object()))
    oakum.set_default(1)
    default = model()
    assert default[:2] == (oakum.gpu(1), 1)
    with oakum.cpu():
        assert model()[0] == oakum.cpu()
    assert model() is default


@isolated
def test_threads_wait_for_one_build_and_other_devices_do_not():
    began, finish, built = threading.Event(), threading.Event(), []

    @oakum.per_device
    def model(device):
        built.append(device)
        if device == oakum.gpu(0):
            began.set()
            assert finish.wait(30)
        return object()

    with ThreadPoolExecutor(8) as threads:
        futures = [threads.submit(model) for _ in range(8)]
        assert began.wait(30)
        with oakum.cpu():
            model()
        finish.set()
        assert len({future.result() for future in futures}) == 1
    assert built == [oakum.gpu(0), oakum.cpu()]


@isolated
def test_a_failed_build_is_tried_again_and_none_is_a_result():
    outcomes = iter([KeyError(), None])

    @oakum.per_device
    def model(device):
        if error := next(outcomes):
            raise error

    with pytest.raises(KeyError):
        model()
    assert model() is model() is None


@isolated
def test_clear_frees_every_copy_at_once():
    model = oakum.per_device(Model)
    first = weakref.ref(model())
    with oakum.cpu():
        model()
    model.clear()
    assert first() is None
    assert oakum.gpu(0).memory().used == oakum.cpu().memory().used == 0
    assert model().weights.device == oakum.gpu(0)


@isolated(gpus=2)
def test_an_object_is_destroyed_on_its_own_device():
    destroyed_on = []

    class Detector:
        def __del__(self):
            destroyed_on.append(driver.current_device())

    detector = oakum.per_device(lambda device: Detector())
    with oakum.gpu(1):
        detector()
    detector.clear()
    assert destroyed_on == [1]


@isolated
def test_only_what_this_thread_used_since_a_mark_is_dropped():
    gpu = oakum.gpu(0)
    earlier, mine, theirs = (oakum.per_device(Model) for _ in range(3))
    assert not copies.any_copy(gpu)
    models = [weakref.ref(model()) for model in (earlier, mine, theirs)]
    since = copies.mark()
    mine()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(theirs).result()

    assert copies.held_after_build(since, gpu) is None
    assert copies.drop_used_since(since, oakum.cpu()) == []
    assert copies.drop_used_since(since, gpu) == ["Model"]
    assert [model() is None for model in models] == [False, True, False]
    mine()
    assert copies.held_after_build(since, gpu) >= 3 << 20


@isolated
def test_a_build_that_needs_itself_raises_rather_than_hangs():
    model = oakum.per_device(lambda device: model())
    with pytest.raises(RecursionError, match="its own object on cuda:0"):
        model()


@isolated(on="none")
def test_a_fork_during_a_build_does_not_hang_the_child():
    import warnings

    warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of forking with threads.
    parent, began, finish = os.getpid(), threading.Event(), threading.Event()

    @oakum.per_device
    def model(device):
        began.set()
        return os.getpid() == parent and finish.wait(30)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(model)
        assert began.wait(30)
        if (child := os.fork()) == 0:
            os._exit(model())
        assert os.waitpid(child, 0)[1] == 0
        finish.set()


@isolated(on="none")
def test_it_pickles_without_its_objects():
    import cloudpickle

    model = oakum.per_device(lambda device: threading.Lock())
    lock = model()
    assert pickle.loads(cloudpickle.dumps(model))() is not lock


@pytest.mark.parametrize("build", [lambda: 1, lambda self, device: 1, "model"])
def test_a_function_that_cannot_take_the_device_is_refused_when_decorating(build):
    with pytest.raises(TypeError, match="function of one argument"):
        oakum.per_device(build)
