"""Keeps the code that a service started with, whatever happens on disk.

The first process to import a module puts its source in a memfd that the service's owner holds. A later
process uses the file on disk only while that is unchanged. It also finds, by name, a module that an earlier
one loaded from outside ``sys.path``, as ``torch.hub`` does.
"""

import fcntl
import importlib.util
import linecache
import logging
import marshal
import os
import struct
import sys
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import NamedTuple

from oakum.core import memfd
from oakum.core.locks import ProcessLock
from oakum.core.modules import is_library_file, user_modules

# The sizes of a record's label, which is its name, path and stamp, and of its source.
_HEADER = struct.Struct("<IQ")

_Stamp = tuple[int, int, int]


class _Record(NamedTuple):
    stamp: _Stamp | None
    offset: int
    size: int


class Archive:
    """Any number of processes may read it and add to it. The first record for a path counts."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.user = os.getpid()
        """Other processes leave it alone, since a program's own children may have closed the descriptor."""
        self._paths: dict[str, list[str]] = {}
        self._records: dict[str, _Record] = {}
        self._end = 0
        self._lock = ProcessLock()
        self._has_warned = False

    def paths_of(self, name: str) -> list[str]:
        """Where the module's source was found."""
        with self._lock.here:
            self._catch_up()
            return self._paths.get(name, []) if self.user == os.getpid() else []

    def has_package(self, name: str) -> bool:
        return any(each.startswith(f"{name}.") for each in list(self._paths))

    def original(self, name: str, path: str, *, is_source: bool = True) -> bytes | None:
        """What the file held when it was first imported, or None if it has not changed since."""
        stamp = _stamp(path)
        with self._lock.here:
            if path not in self._records and stamp is not None:
                self._add(name, path, stamp, is_source)
            record = self._records.get(path)
        if record is None or record.stamp == stamp:
            return None
        return os.pread(self.descriptor, record.size, record.offset)

    def _add(self, name: str, path: str, stamp: _Stamp, is_source: bool) -> None:
        self._catch_up()
        if path in self._records:
            return
        with open(path, "rb") as file:
            source = file.read() if is_source else b""
        label = marshal.dumps((name if is_source else "", path, stamp))
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
        try:
            self._catch_up()
            os.ftruncate(self.descriptor, self._end)  # A process may have been killed half way through.
            data = _HEADER.pack(len(label), len(source)) + label + source
            if os.pwrite(self.descriptor, data, self._end) < len(data):
                raise OSError("only part of it could be written")
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logging.getLogger("oakum").warning(
                    "No copy of %s could be kept (%s), so later workers will see edits to it. "
                    "Raise `ulimit -f`.",
                    *(path, error),
                )
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN)
        self._catch_up()

    def _catch_up(self) -> None:
        size = os.fstat(self.descriptor).st_size if self.user == os.getpid() else 0
        while self._end + _HEADER.size <= size:
            label, source = _HEADER.unpack(os.pread(self.descriptor, _HEADER.size, self._end))
            start = self._end + _HEADER.size + label
            if start + source > size:
                return
            name, path, stamp = marshal.loads(os.pread(self.descriptor, label, start - label))
            if path not in self._records:
                self._records[path] = _Record(stamp, start, source)
                self._paths.setdefault(name, []).append(path)
            self._end = start + source


def create(*, with_imported: bool = True) -> int:
    """A new archive's descriptor. It starts with the user's modules that this process has imported."""
    archive = Archive(memfd.create("oakum-code"))
    for name, namespace in user_modules().items() if with_imported else ():
        if namespace["__file__"].endswith(".py"):
            archive.original(name, namespace["__file__"])
    return archive.descriptor


def import_from(descriptor: int) -> Archive:
    """From now on this process imports through the archive."""
    archive, loaded = Archive(descriptor), set[str]()
    get_code, create_module = SourceFileLoader.get_code, ExtensionFileLoader.create_module

    def get_original_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        # A program that loads a file for the second time has asked for what is in it now.
        path, is_first = loader.path, loader.path not in loaded and archive.user == os.getpid()
        loaded.add(path)
        source = archive.original(fullname, path) if is_first else None
        if source is None and _may_have_stale_bytecode(path):
            return loader.source_to_code(loader.get_data(path), path)
        if source is None:
            return get_code(loader, fullname)
        lines = importlib.util.decode_source(source).splitlines(keepends=True)
        linecache.cache[path] = (
            len(source),
            None,
            lines,
            path,
        )  # For tracebacks, and compilers such as Triton.
        return loader.source_to_code(source, path)

    def create_unchanged_module(loader: ExtensionFileLoader, spec: ModuleSpec) -> ModuleType:
        if (
            archive.user == os.getpid()
            and archive.original(spec.name, loader.path, is_source=False) is not None
        ):
            raise ImportError(
                f"{loader.path} has changed since the service started, and no copy of a compiled module is "
                "kept. Put it back, or start the service again."
            )
        return create_module(loader, spec)

    SourceFileLoader.get_code = get_original_code  # type: ignore[assignment, method-assign]
    ExtensionFileLoader.create_module = create_unchanged_module  # type: ignore[assignment, method-assign]
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _MovedFinder(archive))
    sys.meta_path.append(_MissingFinder(archive))
    return archive


class _MissingFinder:
    """For what the other finders do not find."""

    def __init__(self, archive: Archive) -> None:
        self.archive = archive

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if paths := self.archive.paths_of(name):
            return _spec(name, paths[-1])
        return ModuleSpec(name, None, is_package=True) if self.archive.has_package(name) else None


class _MovedFinder(_MissingFinder):
    """For a module that has since become a package, or the other way round."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        paths = self.archive.paths_of(name)
        found = PathFinder.find_spec(name, path) if paths else None
        if found is None or found.origin in paths:
            return found
        stem = _stem(found.origin or next(iter(found.submodule_search_locations or ()), ""))
        return next((_spec(name, each) for each in paths if _stem(each) == stem), found)


def _may_have_stale_bytecode(path: str) -> bool:
    """Python goes by the size and the second, and so misses a quick edit."""
    source, cached = (
        _stamp(path),
        None if is_library_file(path) else _stamp(importlib.util.cache_from_source(path)),
    )
    return source is not None and cached is not None and cached[1] <= source[1] < cached[1] + 10**9


def _spec(name: str, path: str) -> ModuleSpec | None:
    return importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, path))


def _stem(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__")


def _stamp(path: str) -> _Stamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino
