"""What holds for the package as a whole."""

import ast
import re
import subprocess
from pathlib import Path

import pytest

import oakum
from support import run_python


def package_files(pattern):
    """An editable install spreads the package over two folders."""
    return [path for folder in oakum.__path__ for path in Path(folder).rglob(pattern)]


def test_importing_loads_nothing_else():
    code = """
        import sys
        before = set(sys.modules)
        import oakum
        print(*set(sys.modules) - before, "libcuda" in open("/proc/self/maps").read())
    """
    *loaded, has_driver = run_python(code, gpus=1).stdout.split()
    assert [name for name in loaded if name.partition(".")[0] in ("oakum", "numpy")] == ["oakum"]
    assert has_driver == "False"


def test_no_public_name_loads_a_dependency_or_starts_the_driver():
    code = """
        import sys
        from oakum import *
        from oakum.testing import simulator
        heavy = {"numpy", "cupy", "torch", "jax", "pynvml", "cuda.pathfinder", "rich", "typer"}
        print(*heavy & sys.modules.keys(), simulator.calls("cuInit"))
    """
    assert run_python(code, gpus=1).stdout.split() == ["0"]


def test_type_checkers_see_the_same_names_as_programs():
    tree = ast.parse(Path(oakum.__file__).read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    declared = {alias.name: node.module for node in imports for alias in node.names if "oakum" in node.module}
    assert declared == {name: f"oakum.{home}" for name, home in oakum._HOMES.items()}
    assert sorted(declared) == sorted(oakum.__all__) == [name for name in dir(oakum) if name[0] != "_"]
    with pytest.raises(AttributeError, match="gaurd"):
        _ = oakum.gaurd


def test_the_stub_and_the_native_module_have_the_same_names():
    from oakum import _native

    def declared(body):
        targets = [getattr(node, "targets", [getattr(node, "target", node)])[0] for node in body]
        return {getattr(each, "id", getattr(each, "name", "_")) for each in targets}

    def public(names):
        return {name for name in names if not name.startswith("_")}

    stub = ast.parse(package_files("_native.pyi")[0].read_text())
    assert public(declared(stub.body)) == public(dir(_native))
    for node in stub.body:
        if isinstance(node, ast.ClassDef):
            assert public(declared(node.body)) == public(dir(getattr(_native, node.name))), node.name


def test_no_built_file_links_to_cuda():
    built = package_files("*.so*")
    assert any(path.name.startswith("_native") for path in built)
    for path in built:
        dynamic = subprocess.run(["readelf", "-dW", path], capture_output=True, text=True, check=True).stdout
        needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
        assert needed, dynamic
        # The simulator's libraries bear NVIDIA's names, and link to each other.
        own = {other.name for other in path.parent.iterdir()} if path.parent.name == "simulator" else set()
        assert [name for name in needed if re.match("lib(cu|nv)", name) and name not in own] == [], path
        assert b"cudaGetErrorString" not in path.read_bytes(), f"{path} holds a static CUDA runtime"


def test_the_version_is_the_projects():
    import tomllib

    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert oakum.__version__ == project["project"]["version"]
