"""Whatever a user can reach is a promise, so nothing is reachable by accident."""

import re
import subprocess
from concurrent.futures import Future
from pathlib import Path

import oakum
from support import isolated

ROOT = Path(__file__).parents[2]


def is_code(member):
    return callable(member) or isinstance(member, property)


def manual():
    return "\n".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))


def test_the_librarys_c_functions_are_those_of_its_header_and_the_manual():
    header = re.sub(r"/\*.*?\*/", "", Path(oakum.get_include(), "oakum.h").read_text(), flags=re.S)
    declared = set(re.findall(r"\b(oakum_\w+)\(", header))
    listing = subprocess.check_output(["nm", "-D", "--defined-only", oakum.get_library()], text=True)
    # Names of C++ are for Oakum's own binaries, and the others that begin so are the linker's.
    exported = {name for *_, name in map(str.split, listing.splitlines()) if not name.startswith("_")}
    assert "oakum_allocate" in declared
    assert exported == declared
    assert declared - set(re.findall(r"oakum_\w+", (ROOT / "docs/c-api.md").read_text())) == set()


@isolated(on="none")
def test_every_public_attribute_is_in_the_manual():
    def load(device):
        return lambda streams: (item for item in [1]) if streams else 1

    class Model:
        @oakum.guard
        def method(self): ...

    with oakum.Service(load) as service:
        stream, future = service.stream(True), service.submit(False)
        assert (list(stream), future.result()) == ([1], 1)
        health = service.health()
        made = [service, service.options(), stream, service.astream(False), future, health, *health.workers]
    client, guarded = oakum.connect("absent.sock"), oakum.guard(abs)
    made += [client, client.health().last_fault, guarded, guarded.stats(), Model().method, oakum.Slots(1)]
    made += [oakum.cpu(), oakum.cpu().memory(), oakum.report(), oakum.per_device(str), oakum.allocate(1)]
    made += [oakum.HandlePool(list, len), oakum.Event("retry", 0, None, "f", "busy"), oakum.Busy()]

    quoted = " ".join(re.findall(r"`([^`\n]+)`", manual()))
    documented = set(re.findall(r"\w+", quoted))
    undocumented = []
    for each in made:
        base = next(kind for kind in (str, Future, Exception, object) if isinstance(each, kind))
        own = {name for name in set(dir(each)) - set(dir(base)) if not name.startswith("_")}
        if type(each).__name__ in oakum.__all__:  # The API page shows its members' docstrings.
            own -= {name for name, member in vars(type(each)).items() if member.__doc__ and is_code(member)}
        undocumented += [f"{type(each).__name__}.{name}" for name in own - documented]
    assert undocumented == []
