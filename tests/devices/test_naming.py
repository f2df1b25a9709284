"""Naming devices, and asking which there are."""

import copy
import logging
import os
import pickle

import pytest

import oakum
from support import isolated


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        ("cpu", "cpu"),
        (" CPU\n", "cpu"),
        ("cpu:0", "cpu"),
        ("GPU", "cuda:0"),
        (" cuda ", "cuda:0"),
        ("gpu:1", "cuda:1"),
        ("GPU 1", "cuda:1"),
        ("Cuda : 12", "cuda:12"),
        ("1", "cuda:1"),
        (1, "cuda:1"),
    ],
)
def test_a_device_is_named_as_people_type_it(spec, name):
    assert str(oakum.device(spec)) == name


@pytest.mark.parametrize(
    "spec", ["", "tpu", "cuda:-1", "cuda:x", "cpu:1", "gpu:0,1", -1, 1.0, True, [0], b"cpu"]
)
def test_what_names_no_device_is_refused_and_quoted(spec):
    with pytest.raises(ValueError, match=r"device|index") as caught:
        oakum.device(spec)
    assert str(spec) in str(caught.value)


@pytest.mark.parametrize("index", [-1, True, "0", 0.5, None])
def test_a_gpus_index_is_a_whole_number(index):
    with pytest.raises(ValueError, match="index"):
        oakum.gpu(index)


def test_frameworks_devices_and_integers_name_devices():
    import cupy
    import numpy as np
    import torch

    assert oakum.device(torch.device("cpu")) == oakum.cpu()
    assert oakum.device(torch.device("cuda")) == oakum.gpu(0)
    assert oakum.device(torch.device("cuda", 3)) == oakum.gpu(3)
    assert oakum.device(cupy.cuda.Device(2)) == oakum.gpu(2)
    assert oakum.device(np.int64(1)) == oakum.gpu(1)
    for spec in (torch.device("meta"), np.zeros(3), torch.zeros(3)):
        with pytest.raises(ValueError, match="device"):
            oakum.device(spec)


def test_a_device_is_a_value():
    cpu, second = oakum.cpu(), oakum.gpu(1)
    assert (cpu.type, cpu.index, second.type, second.index) == ("cpu", 0, "cuda", 1)
    assert len({cpu, oakum.device("cpu"), oakum.gpu(0), second, oakum.Device("gpu:1")}) == 3
    assert pickle.loads(pickle.dumps([cpu, second])) == copy.deepcopy([cpu, second]) == [cpu, second]
    assert eval(repr(second)) == second
    assert f"{second:>8}" == "  cuda:1"
    with pytest.raises(AttributeError):
        second.index = 0


@isolated(on="none")
def test_with_no_gpu_the_cpu_is_the_default():
    import numpy as np

    assert oakum.gpus() == []
    assert oakum.current() == oakum.cpu()
    assert oakum.current().xp is np
    assert oakum.allocate(16).device == oakum.cpu()


@isolated(gpus=2)
def test_every_use_of_an_absent_gpu_says_why():
    absent = oakum.gpu(2)
    uses = [
        absent.__enter__,
        absent.memory,
        absent.empty_cache,
        absent.reset,
        lambda: absent.xp,
        lambda: oakum.use(absent),
        lambda: oakum.set_default(absent),
        lambda: oakum.to([], absent),
        lambda: oakum.allocate(16, absent),
        lambda: oakum.configure(absent, limit="1MiB"),
        lambda: oakum.report(absent),
    ]
    for use in uses:
        with pytest.raises(oakum.NoDevice, match=r"cuda:2 .* only cuda:0 to cuda:1") as caught:
            use()
        assert caught.value.device == "cuda:2"
    assert oakum.current() == oakum.gpu(0)


@isolated(gpus=3)
def test_cuda_visible_devices_counts_even_when_set_after_asking():
    assert oakum.gpus() == [oakum.gpu(0), oakum.gpu(1), oakum.gpu(2)]
    os.environ["CUDA_VISIBLE_DEVICES"] = "2"
    assert oakum.gpus() == [oakum.gpu(0)]
    with pytest.raises(oakum.NoDevice, match="CUDA_VISIBLE_DEVICES='2'"):
        oakum.use(1)


@isolated(driver=["broken"])
def test_a_broken_driver_is_logged_once_with_its_error():
    records = []
    logging.getLogger("oakum").addFilter(records.append)
    assert oakum.gpus() == oakum.gpus() == []
    assert oakum.current() == oakum.cpu()
    with pytest.raises(oakum.NoDevice, match=r"failed to start .*CUDA_ERROR"):
        oakum.use("gpu")
    assert ["CUDA_ERROR" in record.getMessage() for record in records] == [True]


@isolated(on=("simulator", "gpu"))
def test_asking_starts_no_driver_and_leaves_fork_usable():
    from oakum.cli.doctor import examine
    from support import driver

    assert oakum.current() == oakum.gpus()[0]
    assert examine()["default_device"] == "cuda:0"
    oakum.install(limit="50%")
    assert oakum.empty_cache() == oakum.gpu(0).empty_cache() == 0
    assert list(oakum.report().as_dict()) == ["cpu"]
    not_initialized = 3
    assert driver.refusal("cuDeviceGetCount", ...) == not_initialized

    if (child := os.fork()) == 0:
        buffer = oakum.allocate(4)
        buffer.write(b"fork")
        os._exit((buffer.device, buffer.read()) != (oakum.gpu(0), b"fork"))
    assert os.waitpid(child, 0)[1] == 0


@isolated
def test_a_forked_worker_may_hide_the_gpus_from_itself():
    assert oakum.current() == oakum.gpu(0)
    if (child := os.fork()) == 0:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os._exit((oakum.current(), oakum.allocate(4).device) != (oakum.cpu(), oakum.cpu()))
    assert os.waitpid(child, 0)[1] == 0


def test_pytorch_takes_a_device_wherever_it_takes_a_name():
    import torch

    assert torch.nn.Linear(1, 1, device="meta").to_empty(device=oakum.cpu()).to(oakum.cpu()).weight.is_cpu
    assert torch.zeros(1, device=oakum.cpu()).is_cpu
    assert torch.device(oakum.gpu(3)) == torch.device("cuda", 3)
    assert (oakum.cpu(), oakum.gpu(3), type(str(oakum.gpu(3)))) == ("cpu", "cuda:3", str)
