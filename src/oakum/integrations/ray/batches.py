"""``map_batches``, for Ray Data."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

from oakum.core.errors import ContextLost, DeadlineExceeded, OakumError, OutOfMemory, WorkerDied
from oakum.core.events import emit
from oakum.integrations.ray.hosting import Blueprint, take_blueprint
from oakum.service.client.service import Loader

if TYPE_CHECKING:
    from ray.data import Dataset

OnFault = Callable[[Any, OakumError], Any]

_REASONS = {
    ContextLost: "context_lost",
    WorkerDied: "worker_died",
    DeadlineExceeded: "deadline_exceeded",
    OutOfMemory: "out_of_memory",
}


def map_batches(
    dataset: "Dataset",
    load: Loader,
    *,
    batch_size: int | Literal["auto"] | None,
    num_gpus: float = 1,
    on_fault: OnFault | None = None,
    **options: Any,
) -> "Dataset":
    """``dataset.map_batches``, with actors that each hold ``Service(load)`` and pass it their batches::

        labelled = map_batches(photos, load, batch_size=64, standby=1, on_fault=lambda row, error: None)

    ``num_gpus``: for each actor. With 0 the service runs on the CPU.
    ``on_fault``: with this, a batch that kills its context, crashes, hangs or does not fit is halved until
    the guilty rows are alone, so the function must be safe to run again. ``on_fault(row, error)`` gets each
    as a batch of one, and returns a batch to put in its place, or None to leave it out. Without it the error
    goes to Ray Data.

    Every other option is ``Service``'s, except ``devices`` and ``concurrency``, or
    else ``Dataset.map_batches``'s.
    """
    if on_fault is not None and not callable(on_fault):
        raise ValueError(f"on_fault must be a function of a row and an error, or None, not {on_fault!r:.80}.")
    for name in ("fn_constructor_args", "fn_constructor_kwargs"):
        if name in options:
            raise ValueError(f"{name} cannot be set. Bind such arguments to load, with functools.partial.")
    # An actor makes one call at a time, so this can only mean Ray's number of actors.
    actors = {"concurrency": options.pop("concurrency")} if "concurrency" in options else {}
    blueprint = take_blueprint(load, options)
    return dataset.map_batches(
        OakumService,
        fn_constructor_args=(blueprint, on_fault),
        batch_size=batch_size,
        num_gpus=num_gpus,
        **options,
        **actors,
    )


class OakumService:
    """Ray Data shows this name in its progress bars. The service closes when Ray drops the object."""

    def __init__(self, blueprint: Blueprint, on_fault: OnFault | None) -> None:
        self._name, self._on_fault = blueprint.name, on_fault
        self._service = blueprint.start()

    def __call__(self, batch: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        pending = [batch]
        while pending:
            piece = pending.pop()
            try:
                result = self._service(piece, *args, **kwargs)
            except (ContextLost, WorkerDied, DeadlineExceeded, OutOfMemory) as error:
                if self._on_fault is None:
                    raise
                reason = next(word for kind, word in _REASONS.items() if isinstance(error, kind))
                if (length := _length(piece)) > 1:
                    half = (length + 1) // 2
                    emit("split", error.device, self._name, reason, size=length, new_size=half)
                    pending += [_rows(piece, half, length), _rows(piece, 0, half)]
                    continue
                result = self._on_fault(piece, error)
                emit("bad_row", error.device, self._name, reason, replaced=result is not None)
                if result is None:
                    continue
            yield result


def _length(batch: Any) -> int:
    return len(next(iter(batch.values()), ())) if isinstance(batch, Mapping) else len(batch)


def _rows(batch: Any, start: int, stop: int) -> Any:
    """Of NumPy's columns, a pandas frame or an Arrow table."""
    if isinstance(batch, Mapping):
        return {name: column[start:stop] for name, column in batch.items()}
    if hasattr(batch, "iloc"):
        return batch.iloc[start:stop]
    return batch.take(list(range(start, stop)))  # A slice would be pickled with its whole table.
