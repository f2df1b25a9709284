"""The mistakes of a first day: each gets a message that names the cause and the way out."""

import dataclasses
import logging
import pickle
import sys

import numpy as np
import pytest

import oakum
from recovery.common import raises
from service.common import family, named, quietly, tidy
from service.models import OnUnpickle
from support import isolated


def test_a_model_or_a_function_of_no_device_is_refused_as_a_loader_before_anything_starts():
    import torch

    before = family()
    for make, kind in ((oakum.Service, ValueError), (oakum.per_device, TypeError)):
        with raises(kind, "not the Linear itself", "model.to(device)"):
            make(torch.nn.Linear(1, 1))
        for build in (lambda: None, lambda name, device: None):
            with raises(kind, "a function of one argument, the device"):
                make(build)
    assert family().keys() <= before.keys()


def test_a_per_device_function_that_is_used_as_its_object_says_to_call_it():
    model = oakum.per_device(str)
    with raises(TypeError, "write str()(...)"):
        model("a batch")
    with raises(AttributeError, "f().generate"):
        model.generate()
    assert pickle.loads(pickle.dumps(model))() == oakum.current()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("slot", "Did you mean slots?"),
        ("retries", "Did you mean retry?"),
        ("timeout", "Only a Service"),
        ("limit", "oakum.install(limit=...)"),
        ("batch_size", "Its options are slots, "),
    ],
)
def test_an_option_that_the_guard_lacks_leads_to_the_right_one(name, words):
    with raises(ValueError, repr(name), words):
        oakum.guard(**{name: 1})


@isolated(on="none")
@tidy
def test_passing_the_function_that_answers_as_load_is_explained():
    quietly()
    with (
        oakum.Service(lambda batch: batch.shape) as raising,
        oakum.Service(lambda text: np.zeros(len(text))) as answering,
        oakum.Service(lambda device: device.shape) as merely_wrong,
    ):
        with pytest.raises(oakum.Unavailable) as caught:
            raising.wait_ready()
        assert "with the device as its 'batch'" in caught.value.__cause__.__notes__[0]
        with raises(oakum.Unavailable, "not ndarray", "It is given the device"):
            answering.wait_ready()
        with pytest.raises(oakum.Unavailable) as caught:
            merely_wrong.wait_ready()
        assert not hasattr(caught.value.__cause__, "__notes__")


@isolated(on="none")
@tidy
def test_a_method_that_is_called_directly_or_misspelt_leads_to_the_right_call():
    methods = {f"a{number}": id for number in range(30)} | {"generate": lambda self: "text"}
    with oakum.Service(lambda device: type("Model", (), methods)()) as service:
        with raises(AttributeError, ".method('generate')"):
            service.generate()
        with raises(AttributeError, "Did you mean generate?"):
            service.method("generat")()
        with raises(TypeError, "and 11 more"):
            service()
        assert service.method("generate")() == "text"


@isolated(on="none")
@tidy
def test_a_large_model_that_load_captures_works_and_is_warned_of():
    records = []
    logging.getLogger("oakum").addFilter(records.append)
    weights = bytes(65 << 20)
    with oakum.Service(lambda device: abs):
        assert records == []
    with oakum.Service(lambda device: lambda: len(weights)) as service:
        assert service() == len(weights)
    assert ["load refers to 65.0 MiB" in record.getMessage() for record in records] == [True]


@isolated(on="none")
@tidy
def test_a_framework_that_load_names_only_by_a_submodule_is_imported_before_the_first_worker(tmp_path):
    (tmp_path / "transformers").mkdir()
    for module in ("__init__", "auto"):
        (tmp_path / "transformers" / f"{module}.py").write_text("import os\nPID = os.getpid()\ndef f(): ...")
    sys.path.insert(0, str(tmp_path))
    from transformers.auto import f

    with oakum.Service(lambda device: f() or (lambda: sys.modules["transformers.auto"].PID)) as service:
        assert service() == named("oakum-template")


@isolated
@tidy
def test_only_a_gpus_worker_says_that_arguments_arrive_on_the_host():
    def fail(text):
        raise RuntimeError(text)

    def notes(service, text):
        return "".join(getattr(service.submit(text).exception(), "__notes__", ()))

    mixed = "Expected all tensors to be on the same device, but got index is on cpu"
    with (
        oakum.Service(lambda device: fail) as service,
        oakum.Service(lambda device: fail, devices="cpu") as host,
    ):
        assert "oakum.to(...)" in notes(service, mixed)
        assert notes(service, "The shapes differ") == notes(host, mixed) == ""


@isolated(on="gpu")
def test_real_libraries_that_are_given_host_arrays_say_to_move_them():
    import cupy
    import torch

    def load(device):
        models = {
            "embedding": torch.nn.Embedding(4, 2).to(device),
            "convolution": torch.nn.Conv1d(1, 1, 1).to(device),
            "cupy": cupy.sin,
        }
        return lambda name, batch: models[name](batch)

    batches = {"embedding": torch.tensor([1]), "convolution": torch.ones(1, 1, 4), "cupy": np.ones(4)}
    with oakum.Service(load) as service:
        errors = [service.submit(name, batch).exception() for name, batch in batches.items()]
    assert [error for error in errors if "oakum.to(" not in str(getattr(error, "__notes__", ""))] == []


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    path: str


def refuse(path):
    raise Frozen("model.pt")


@isolated(on="none")
def test_an_error_that_is_frozen_takes_its_note_and_stays_itself():
    quietly()
    with oakum.Service(refuse) as service, pytest.raises(oakum.Unavailable) as caught:
        service.wait_ready()
    assert caught.value.__cause__ == Frozen("model.pt")
    assert "with the device as its 'path'" in caught.value.__cause__.__notes__[0]

    with oakum.Service(lambda device: lambda: OnUnpickle(refuse, "")) as service:
        error = service.submit().exception()
    assert (error, "could not be unpickled" in error.__notes__[0]) == (Frozen("model.pt"), True)
