"""Every worker, first or replacement, is the program that the user wrote."""

import importlib
import os
import shutil
import subprocess
import sys
import textwrap

import pytest

import oakum
from service.common import LONG, named, pids, quietly, reap_orphans, tidy
from service.models import call, die
from support import isolated, run_python
from support.driver import wait_until
from support.processes import environment


def script(code, tmp_path, **files):
    """Runs the code as a script beside those modules, and returns the lines that it prints."""
    for name, text in {"script": f"import oakum\n{textwrap.dedent(code)}", **files}.items():
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
    return run_python([tmp_path / "script.py"]).stdout.splitlines()


def crash(service):
    assert isinstance(service.submit(die, "kill").exception(LONG), oakum.WorkerDied)


def test_a_scripts_definitions_exist_once_and_no_request_or_result_redefines_them(tmp_path):
    code = """
        import dataclasses, enum, functools, pickle, sys

        WORDS, made = {}, []

        class Base:
            def __init_subclass__(cls):
                made.append(cls.__name__)

        @dataclasses.dataclass
        class Query(Base):  # load does not mention it.
            text: str
            def ids(self):
                return [WORDS.get(word, 0) for word in self.text.split()]

        class Mood(enum.Enum):
            calm = 1

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        def helper():
            return MODEL

        def load(device):
            global MODEL
            MODEL = "loaded"
            WORDS.update(red=1, green=2)
            Mood.label = "set by load"
            return lambda function, *args: function(*args)

        checkpoint = pickle.dumps(Query("green"))
        with oakum.Service(load) as service:
            for _ in range(2):
                print(service(lambda: pickle.loads(checkpoint).ids()), service(Query.ids, Query("red green")))
                print(service(lambda f: (f is sys.modules["__main__"].helper, f()), helper))
                print(service(lambda: helper) is helper, service(fibonacci, 30))
                print(service(lambda mood: (mood, mood.label), Mood.calm), hasattr(Mood, "label"))
                print(service(lambda: Query("x")) == Query("x"), made)
                service.restart()
    """
    once = ["[2] [1, 2]", "(True, 'loaded')", "True 832040", "(<Mood.calm: 1>, 'set by load') False"]
    assert script(code, tmp_path) == [*once, "True ['Query']"] * 2


def test_a_global_that_the_caller_has_changed_reaches_that_request_and_no_other(tmp_path):
    code = """
        SCALE, TABLE = 2, {}

        def scaled(x):
            return x * SCALE + TABLE["offset"]

        def load(device):
            TABLE["offset"] = 100
            return lambda function=None: function() if function else scaled(1)

        with oakum.Service(load) as service:
            print(service(lambda: scaled(1)))
            SCALE = 3
            print(service(lambda: scaled(1)), service())
            def scaled(x):
                return -x
            print(service(lambda: scaled(1)), service())
    """
    assert script(code, tmp_path) == ["102", "103 102", "-1 102"]


def test_what_a_module_defines_stays_that_modules_own(tmp_path):
    library = """
        import random
        REGISTRY, OPTIONS, MISSING = {}, {"size": 1}, object()
        generator = random.Random()
        draw = generator.random
        def register():
            REGISTRY["model"] = OPTIONS["size"]
        def is_missing(value, default=MISSING):
            return value is default
    """
    code = """
        import xml.dom.minidom
        from random import random, seed
        from numpy.random import normal
        import library
        from library import MISSING, OPTIONS, REGISTRY as MODELS, draw

        OPTIONS["size"] = 5

        def load(device):
            library.register()
            def answer():
                tag = xml.dom.minidom.parseString("<a/>").documentElement.tagName
                return (MODELS, OPTIONS, library.is_missing(MISSING), tag), (random(), normal(), draw())
            return answer

        with oakum.Service(load) as service:
            (facts, first), (_, second) = service(), service.restart()()
        print(facts, [one == other for one, other in zip(first, second)])
    """
    facts = "({'model': 5}, {'size': 5}, True, 'a')"
    assert script(code, tmp_path, library=library) == [f"{facts} [False, False, False]"]


def test_a_closure_shares_its_modules_globals_with_the_modules_functions(tmp_path):
    module = """
        TABLE = {}
        def fill():
            TABLE["key"] = "filled"
        def make():
            return lambda device: fill() or (lambda: TABLE)
    """
    code = "import app\nwith oakum.Service(app.make()) as service: print(service())"
    assert script(code, tmp_path, app=module) == ["{'key': 'filled'}"]


def test_a_seeded_script_gets_the_weights_of_a_direct_call_and_fresh_draws_after(tmp_path):
    code = """
        import numpy, torch

        def draw():
            return torch.rand(1).item(), numpy.random.random()

        def load(device):
            weights = draw(), oakum.shared_weights(draw), draw()
            return lambda: (weights, draw())

        def load_and_seed(device):
            torch.manual_seed(3), numpy.random.seed(3)
            return draw

        torch.manual_seed(3), numpy.random.seed(3)
        with oakum.Service(load) as service, oakum.Service(load_and_seed) as seeded:
            (weights, first), (again, second) = service(), service.restart()()
            print(weights == again == load("cpu")()[0], set(first) & set(second))
            print(seeded() == load_and_seed("cpu")())
    """
    assert script(code, tmp_path) == ["True set()", "True"]


def test_switches_of_the_script_and_of_a_build_reach_every_worker(tmp_path):
    code = """
        import os, numpy, torch

        LABELS = {}

        def read():
            backends = torch.backends
            return (
                torch.ones(1).dtype, backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32,
                torch.are_deterministic_algorithms_enabled(), backends.cudnn.benchmark,
                torch.get_num_threads(), torch.is_grad_enabled(), numpy.geterr()["divide"],
                os.environ.get("BUILT"), LABELS,
            )

        def load(device):
            size = None

            def build():
                nonlocal size
                torch.backends.cudnn.benchmark, os.environ["BUILT"], size = True, "yes", 7
                LABELS[0] = "cat"

            oakum.shared_weights(build)
            return lambda: (*read(), size)

        torch.set_default_dtype(torch.float64), torch.set_num_threads(5), torch.set_grad_enabled(False)
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = True, False
        torch.use_deterministic_algorithms(True), numpy.seterr(divide="raise")
        with oakum.Service(load) as service:
            print(service(), service.restart()(), load("cpu")(), sep="\\n")
    """
    expected = "(torch.float64, True, False, True, True, 5, False, 'raise', 'yes', {0: 'cat'}, 7)"
    assert script(code, tmp_path) == [expected] * 3


FRAMEWORK = (
    "import os, sys\nMODE, BY, HELPER = os.environ.get('MODE'), os.getpid(), sys.modules.get('helper')"
)


@pytest.mark.parametrize(
    ("before", "expected", "is_imported_ahead"),
    [
        ("os.environ['MODE'] = 'exact'", "timm.MODE == 'exact'", True),
        ("os.environ['MODE'] = str(os.getpid())", "timm.MODE == str(os.getpid())", False),
        ("sys.modules['helper'] = 'a stand-in'", "timm.HELPER == 'a stand-in'", False),
        ("sys.path.insert(0, os.path.dirname(__file__) + '/own')", "'/own/' in timm.__file__", True),
    ],
)
@isolated(on="none")
@tidy
def test_the_template_imports_ahead_only_as_load_would(before, expected, is_imported_ahead, tmp_path):
    quietly()
    (tmp_path / "own").mkdir()
    for folder in (tmp_path, tmp_path / "own"):
        (folder / "timm.py").write_text(FRAMEWORK)
    body = f"{before}; import timm; return lambda: ({expected}, timm.BY != os.getpid())"
    (tmp_path / "model.py").write_text(f"import os, sys\ndef load(device): {body}")
    sys.path.insert(0, str(tmp_path))
    with oakum.Service("model:load") as service:
        answers = [service.wait_ready(LONG)(), service.restart(LONG)(), service.restart(LONG)()]
    assert answers == [(True, False), (True, is_imported_ahead), (True, is_imported_ahead)]


@isolated
@tidy
def test_a_worker_on_the_cpu_does_not_get_what_the_gpus_load_imported(tmp_path):
    (tmp_path / "timm.py").write_text(FRAMEWORK)
    sys.path.insert(0, str(tmp_path))

    def load(device):
        os.environ["MODE"] = device.type
        mode = __import__("timm").MODE
        return lambda: mode

    with oakum.Service(load) as service:
        assert service.wait_ready(LONG)() == "cuda"
        with oakum.cpu():
            assert service() == "cpu"


@pytest.mark.parametrize("change", ["edited", "removed", "made a package"])
@pytest.mark.parametrize("victim", ["oakum-worker", "oakum-super"])
@isolated(on="none")
@tidy
def test_a_service_keeps_its_code_and_its_process_whatever_changes(change, victim, tmp_path):
    quietly()
    model = "import inspect, os, part\ndef load(device): return lambda: (inspect.getsource(part), state())\n"
    state = "def state(): return os.getcwd(), os.environ['COLOUR'], os.umask(0o27), part.VALUE"
    (tmp_path / "model.py").write_text(model + state)
    (tmp_path / "part.py").write_text("VALUE = 1\n")
    sys.path.insert(0, str(tmp_path))
    os.chdir(tmp_path), os.umask(0o27), os.environ.update(COLOUR="red")
    with oakum.Service("model:load") as service:
        expected = "VALUE = 1\n", (str(tmp_path), "red", 0o27, 1)
        assert service() == expected
        os.chdir("/"), os.umask(0), os.environ.update(COLOUR="blue"), sys.path.pop(0)
        (tmp_path / "part.py").unlink()
        if change == "edited":
            (tmp_path / "part.py").write_text("VALUE = 22\n")
        elif change == "made a package":
            (tmp_path / "part").mkdir()
            (tmp_path / "part" / "__init__.py").write_text("VALUE = 22\n")
        before = pids(service)
        os.kill(named(victim), 9)
        wait_until(lambda: pids(service) not in ([], before))
        assert service() == expected
    reap_orphans()


@isolated(on="none")
@tidy
def test_a_class_that_was_loaded_on_the_fly_outlives_its_worker_and_its_folder(tmp_path):
    (tmp_path / "hub" / "nets").mkdir(parents=True)
    (tmp_path / "hub" / "nets" / "tiny.py").write_text("import sizes\nclass Net:\n    size = sizes.SIZE")
    (tmp_path / "hub" / "sizes.py").write_text("SIZE = 3")

    def build():
        sys.path.insert(0, str(tmp_path / "hub"))
        try:
            return importlib.import_module("nets.tiny").Net()
        finally:
            sys.path.pop(0)

    def load(device):
        net = oakum.shared_weights(build)
        return lambda: net.size

    with oakum.Service(load) as service:
        assert service() == 3
        shutil.rmtree(tmp_path / "hub")
        assert service.restart(LONG)() == 3


@pytest.mark.parametrize("closing", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_program_that_starts_with_descriptors_closed_gets_its_answers(closing, tmp_path):
    program = textwrap.dedent("""
        import ctypes, os, sys, oakum
        data = open(sys.argv[1], "w")  # It takes the closed one's number.
        os.mkdir(gone := sys.argv[1] + ".cwd"), os.chdir(gone), os.rmdir(gone)
        def talk(x):
            print("out"), print("err", file=sys.stderr), ctypes.CDLL(None).puts(b"from C")
            return -x
        with oakum.Service(lambda device: talk) as service:
            data.write(str(service(3)))
        data.close()
    """)
    with environment() as variables:
        command = [
            "sh",
            "-c",
            f'exec "$0" -c "$1" "$2" {closing}',
            sys.executable,
            program,
            tmp_path / "data",
        ]
        subprocess.run(command, env=variables, capture_output=True, timeout=LONG, check=True)
    assert (tmp_path / "data").read_text() == "-3"


@isolated(memory="1GiB")
@tidy
def test_a_standby_loads_on_the_card_that_the_first_worker_saw():
    quietly()

    def load(device):
        from front.common import foreign, ok

        model, cuda = oakum.allocate("16MiB"), foreign()
        seen = *ok(cuda.cuMemGetInfo()), ok(cuda.cuDeviceTotalMem(0))
        return lambda function=None, *args, model=model: function(*args) if function else seen

    with oakum.Service(load, limit="512MiB", standby=1) as service:
        first = service.wait_ready(LONG)()
        crash(service)
        assert service() == first == (496 << 20, 512 << 20, 512 << 20)


@pytest.mark.parametrize("own", [None, "7"])
@isolated(on="none", env={"OMP_NUM_THREADS": None})
@tidy
def test_workers_share_the_cores_unless_the_user_has_chosen(own):
    import torch

    os.environ.update({"OMP_NUM_THREADS": own} if own else {})
    cores = len(os.sched_getaffinity(0))

    def load(device):
        return lambda: (torch.get_num_threads(), os.environ["OMP_NUM_THREADS"])

    with oakum.Service(load, workers=2) as service:
        threads, variable = service()
    assert variable == own if own else (threads == int(variable) <= max(1, cores // 2))


@isolated(gpus=2)
@tidy
def test_jax_and_onnx_runtime_are_pointed_at_each_workers_own_gpu():
    def choices():
        import warnings

        import jax
        import onnxruntime

        warnings.simplefilter("ignore")  # This build has no CUDA provider.
        home = sys.modules[onnxruntime.InferenceSession.__module__]
        providers = ["CUDAExecutionProvider", ("TensorrtExecutionProvider", {"device_id": 5})]
        _, options = home.check_and_normalize_provider_args(providers, None, [])
        return jax.config.values["jax_cuda_visible_devices"], [each.get("device_id", "0") for each in options]

    with oakum.Service(call, devices="all") as service:
        for index in (0, 1):
            with oakum.gpu(index):
                assert service(choices) == (str(index), [str(index), "5"])


@pytest.mark.parametrize("library", ["numpy.random", "torch"])
def test_a_service_can_be_made_while_another_thread_imports_a_library(library, tmp_path):
    code = f"""
        import importlib, sys, threading

        def pause(event, details):
            if event == "import" and details[0].startswith("{library}.") and not begun.is_set():
                begun.set()
                made.wait(1)  # If the service waits for the import, as it should, this runs out.

        begun, made = threading.Event(), threading.Event()
        Service = oakum.Service
        sys.addaudithook(pause)
        importer = threading.Thread(target=importlib.import_module, args=["{library}"])
        importer.start()
        begun.wait()
        with Service(lambda device: abs, preload=[]) as service:
            made.set()
            print(service(-3))
    """
    assert script(code, tmp_path) == ["3"]
