"""The wheel and the sdist hold what they need, and nothing else."""

import io
import re
import subprocess
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

ROOT = Path(__file__).parents[2]
STAND_INS = ["cuda.so.1", "nvidia-ml.so.1", "cublas.so.13", "cublasLt.so.13"]
STAND_INS += ["cudnn.so.9", "cusolver.so.12", "cusparse.so.12"]
BUILT = {
    f"oakum/_native{sysconfig.get_config_var('EXT_SUFFIX')}",
    "oakum/lib/liboakum.so",
    "oakum/lib/liboakum-front.so",
    "oakum/lib/oakum-probe",
    *(f"oakum/simulator/lib{name}" for name in STAND_INS),
}


def sources(*patterns):
    """The checkout's files that git does not ignore."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *patterns]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    return {name for name in listed.split("\0") if (ROOT / name).is_file()}


@pytest.fixture
def wheel(pytestconfig):
    with zipfile.ZipFile(pytestconfig.option.wheel) as archive:
        yield archive


def dynamic(wheel, name, tag):
    """The values of one tag in a built file's dynamic section."""
    section = ELFFile(io.BytesIO(wheel.read(name))).get_section_by_name(".dynamic")
    return [getattr(entry, tag) for entry in section.iter_tags(f"DT_{tag.upper()}")]


def test_the_sdist_holds_what_a_build_reads(pytestconfig):
    with tarfile.open(pytestconfig.option.sdist) as archive:
        held = {member.name.partition("/")[2] for member in archive if member.isfile()}
    needed = sources("CMakeLists.txt", "LICENSE", "README.md", "pyproject.toml", "src", "native")
    assert held == needed - sources("native/tests") | {"PKG-INFO"}


def test_the_wheel_holds_the_package_and_no_library_of_the_machine(wheel):
    held = {name for name in wheel.namelist() if not name.endswith("/") and ".dist-info/" not in name}
    assert held == {name.removeprefix("src/") for name in sources("src")} | BUILT | {"oakum/include/oakum.h"}


def test_the_wheel_is_for_manylinux(wheel):
    assert re.search(r"-manylinux_2_\d+_\w+\.whl$", wheel.filename)


def test_the_repair_leaves_the_drivers_names_alone(wheel):
    front = "oakum/lib/liboakum-front.so"
    assert dynamic(wheel, front, "soname") == ["libcuda.so.1"]
    assert dynamic(wheel, front, "needed")[:2] == ["liboakum-next.so", "liboakum.so"]
    assert dynamic(wheel, front, "rpath") == ["$ORIGIN"]
    for name in STAND_INS:
        assert dynamic(wheel, f"oakum/simulator/lib{name}", "soname") == [f"lib{name}"]
    assert "libcuda.so.1" in dynamic(wheel, "oakum/simulator/libcublas.so.13", "needed")


@pytest.mark.parametrize("name", sorted(BUILT))
def test_no_built_file_looks_for_libraries_where_it_was_built(wheel, name):
    searched = dynamic(wheel, name, "rpath") + dynamic(wheel, name, "runpath")
    assert [path for entry in searched for path in entry.split(":") if not path.startswith("$ORIGIN")] == []
