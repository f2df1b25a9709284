"""Takes an object apart into a ``Share``, letting go of its memory piece by piece."""

import gc
import io
import logging
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from oakum import _native
from oakum._native import CPU
from oakum.core import memfd
from oakum.core.classification import Fault, classify
from oakum.core.sizes import format_size
from oakum.frameworks.sharing import Piece, Reducer
from oakum.memory import caches
from oakum.service.transport.definitions import DefinitionPickler, Purpose
from oakum.service.weights import effects, files, moving
from oakum.service.weights.share import Layout, Share

# Kernels are chosen by alignment, so each piece keeps its address modulo this.
_ALIGNMENT = 256
# Less than this may be something that build() left in a library, such as a work area.
_SECOND_COPY = 64 << 20

_log = logging.getLogger("oakum")


class _Pickler(DefinitionPickler):
    def __init__(self, file: io.BytesIO, pieces: dict[Piece, int]) -> None:
        super().__init__(file, Purpose.weights)
        self._pieces, self._reducer = pieces, Reducer()

    def persistent_id(self, value: object) -> int | None:
        return self._pieces.setdefault(value, len(self._pieces)) if type(value) is Piece else None

    def reducer_override(self, value: Any) -> Any:
        return self._reducer.reduce(value) or super().reducer_override(value)


@dataclass(eq=False)
class _Run:
    """Pieces that overlap, and so move together."""

    place: int
    address: int
    size: int
    private: bool
    pieces: list[Piece] = field(default_factory=list)
    offset: int = 0

    def drop(self) -> None:
        for piece in self.pieces:
            piece.owner = None


def cannot_share(what: str, reason: object) -> TypeError:
    return TypeError(
        f"Cannot share {what}: {reason}. shared_weights needs an object that pickles, with its weights "
        "in NumPy, CuPy or PyTorch arrays. Make the rest outside it."
    )


def is_the_objects_fault(error: Exception) -> bool:
    return not isinstance(error, MemoryError) and classify(error) is Fault.other


def pack(build: Callable[[], object], index: int, what: str) -> Share:
    """Calls ``build`` here, so that no frame above holds on to its result."""
    watch = effects.Watch(build)
    pickled, pieces = _take_apart((build(), watch.variables()), what)
    settings = watch.settings()
    gc.collect()  # A model has cycles, which would keep every array alive.
    for piece in pieces:
        if piece.place not in (CPU, index):
            worker = "the CPU" if index == CPU else f"cuda:{index}"
            raise TypeError(
                f"Cannot share {what}: it has an array on cuda:{piece.place}, and this worker runs on "
                f"{worker}. Build it on the device that load() was given."
            )

    runs = _find_runs(pieces)
    host_runs = [run for run in runs if run.place == CPU or run.private]
    gpu_runs = [run for run in runs if run.place != CPU and not run.private]
    host_size, gpu_size = _lay_out(host_runs), _lay_out(gpu_runs)
    offsets = {piece: run.offset + piece.address - run.address for run in runs for piece in run.pieces}
    table = [(piece.place, offsets.get(piece, 0), piece.size, piece.private) for piece in pieces]
    manifest = pickle.dumps((table, pickled, settings), 5)

    page = _native.shareable_page(index) if gpu_size else 0
    gpu_size += -gpu_size % (page or 1)
    share = Share(Layout(host_size, len(manifest), gpu_size, page and moving.CHUNK))
    try:
        if index != CPU:
            _native.synchronize(index)
        share.host = files.create(host_size + len(manifest))
        files.write(share.host, host_size, CPU, _native.address_of(manifest), len(manifest))
        _fill_file(share.host, host_runs)
        if page:
            _fill_gpu(index, share, gpu_runs, what)
        elif gpu_size:
            _log.warning(
                "cuda:%d cannot share memory between processes, so each worker gets a copy of %s (%s).",
                *(index, what, format_size(gpu_size)),
            )
            share.parked = files.create(gpu_size)
            _fill_file(share.parked, gpu_runs)
        caches.empty_cache(index)
    except BaseException:
        share.close()
        raise
    return share


def _take_apart(value: object, what: str) -> tuple[bytes, list[Piece]]:
    file = io.BytesIO()
    pieces: dict[Piece, int] = {}
    pickler = _Pickler(file, pieces)
    try:
        pickler.dump(value)
    except Exception as error:
        if is_the_objects_fault(error):
            raise cannot_share(what, str(error).rstrip(".")) from error
        raise
    return file.getvalue(), list(pieces)


def _find_runs(pieces: list[Piece]) -> list[_Run]:
    """In order of address, so that each of a framework's allocations empties before the next is touched."""
    runs: list[_Run] = []
    for piece in sorted(pieces, key=lambda piece: (piece.place, piece.private, piece.address)):
        if not piece.size:
            continue
        last = runs[-1] if runs else None
        if (
            last is None
            or (last.place, last.private) != (piece.place, piece.private)
            or piece.address >= last.address + last.size
        ):
            runs.append(last := _Run(piece.place, piece.address, 0, piece.private))
        last.size = max(last.size, piece.address + piece.size - last.address)
        last.pieces.append(piece)
    return runs


def _lay_out(runs: list[_Run]) -> int:
    end = 0
    for run in runs:
        run.offset = end + (run.address - end) % _ALIGNMENT
        end = run.offset + run.size
    return end


def _fill_file(fd: int, runs: list[_Run]) -> None:
    for run in runs:
        files.write(fd, run.offset, run.place, run.address, run.size)
        run.drop()
    memfd.seal(fd)


def _fill_gpu(index: int, share: Share, runs: list[_Run], what: str) -> None:
    live_before = caches.live_bytes(index)
    mover = moving.Mover(index, share)
    try:
        for run in runs:
            mover.add(run.offset, run.address, run.size)
            run.drop()
        mover.finish()
    finally:
        mover.close()
    live = caches.live_bytes(index)
    kept = min(live, sum(run.size for run in runs) - (live_before - live))
    if kept >= _SECOND_COPY:
        _log.warning(
            "Something else still refers to %s of %s, so cuda:%d holds that twice. "
            "Create the model inside build(), and keep no other reference to it.",
            *(format_size(kept), what, index),
        )
