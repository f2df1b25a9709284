"""Which frameworks are installed, and whether they suit the driver. It reads metadata and imports none."""

import re
from importlib import metadata
from typing import NamedTuple

# A framework's distributions, as a pattern over normalised names.
_DISTRIBUTIONS = {
    "NumPy": "numpy",
    "CuPy": r"cupy(-cuda\d+x?)?",
    "PyTorch": "torch",
    "JAX": r"jax(-cuda\d+-plugin)?",
    "Numba": "numba(-cuda)?",
    "TensorFlow": "tensorflow(-cpu)?",
    "ONNX Runtime": "onnxruntime(-gpu)?",
    "dlib": "dlib",
}
# The last for which the builds that are advised here are known to exist.
_NEWEST_CUDA = 13


class Package(NamedTuple):
    framework: str
    name: str
    version: str


def installed() -> list[Package]:
    versions: dict[str, str] = {}
    for distribution in metadata.distributions():
        details = distribution.metadata
        if "Name" in details:  # An interrupted install leaves a folder with nothing in it.
            versions.setdefault(re.sub(r"[-_.]+", "-", details["Name"]).lower(), details["Version"])
    return [
        Package(framework, name, version)
        for framework, pattern in _DISTRIBUTIONS.items()
        for name, version in sorted(versions.items())
        if re.fullmatch(pattern, name)
    ]


def cupy_for(driver_version: int) -> str:
    """The requirement that installs CuPy with its CUDA libraries, for such a driver. The Makefile uses it."""
    return f"cupy-cuda{min(driver_version // 1000, _NEWEST_CUDA)}x[ctk]"


def advice(packages: list[Package], driver_version: int) -> list[str]:
    """What to change so that the packages can use a GPU whose driver is ``driver_version``, such as 13000."""
    major = driver_version // 1000
    install_cupy = f'pip install "{cupy_for(driver_version)}"'
    cupys = [package.name for package in packages if package.framework == "CuPy"]
    found = []
    if not cupys:
        found.append(f"CuPy is missing, so NumPy arrays cannot move to a GPU. Run: {install_cupy}")
    if len(cupys) > 1:
        found.append(
            f"{' and '.join(cupys)} overwrite each other's files. "
            f"Run: pip uninstall {' '.join(cupys)} && {install_cupy}"
        )
    for framework, name, version in packages:
        built_for = re.search(r"-cuda(\d\d)|\+cu(\d\d)", f"{name} {version}")
        if built_for and (needs := int(built_for[1] or built_for[2])) > major:
            found.append(
                f"{name} {version} is built for CUDA {needs}, and the driver supports CUDA {major}. "
                f"Update the driver, or install {framework}'s build for CUDA {major}."
            )
        if version.endswith("+cpu") or name.endswith("-cpu"):
            found.append(f"{name} {version} is built for the CPU only. Install {framework}'s CUDA build.")
    if [package.name for package in packages if package.framework == "JAX"] == ["jax"]:
        found.append(f'JAX has no CUDA plugin. Run: pip install "jax[cuda{min(major, _NEWEST_CUDA)}]"')
    return found
