"""What the HTTP tests serve."""

import dataclasses
import hashlib
import itertools
import logging
import os
import time
from collections.abc import Iterator

import numpy as np
import pydantic
from numpy.typing import NDArray

import oakum
from service.models import Gate, die, tally


@dataclasses.dataclass
class Query:
    text: str
    top: int = 3


class Person(pydantic.BaseModel):
    name: str
    age: int = pydantic.Field(ge=0)


class Secret(Exception):
    pass


class Model:
    def __init__(self, device):
        self.folder = os.environ.get("HTTP_FOLDER")

    def __call__(self, text: str, times: int = 1) -> dict[str, str]:
        """Shouts <b>the text</b>."""
        logging.getLogger("model").info("shouting")
        return {"text": text.upper() * times, "id": oakum.current_request().id}

    def echo(self, *args, **kwargs):
        return [args, kwargs]

    def tensors(self, **inputs):
        return inputs

    def typed(
        self, query: Query, person: Person, row: NDArray[np.int16], extra: Query | Person | None = None
    ) -> Person:
        assert (type(query), type(person), row.dtype) == (Query, Person, np.int16)
        return {
            "query": query,
            "person": person,
            "row": row * 2,
            "extra": type(extra).__name__,
            "sum": row.sum(),
        }

    def photo(self, file: bytes, scale: float = 1.0, tags: list[str] | None = None):
        return {"digest": hashlib.sha1(file).hexdigest(), "scale": scale, "tags": tags}

    def reverse(self, data: bytes):
        return data[::-1]

    def count(self, most: int, then: str | None = None) -> Iterator[int]:
        try:
            yield from itertools.islice(itertools.count(), most)
            if then:
                self.fail(then)
        finally:
            tally(f"{self.folder}/closed")

    @oakum.batched(max_size=8)
    def company(self, numbers: list[int]):
        time.sleep(0.01)
        return np.array([[number, len(numbers)] for number in numbers])

    def hold(self, name="gate"):
        return Gate(self.folder, name).hold(name)

    def until_cancelled(self):
        tally(f"{self.folder}/began")
        while not oakum.current_request().cancelled:
            time.sleep(0.002)

    def note(self, text):
        tally(f"{self.folder}/notes", text)

    def span(self):
        from opentelemetry.sdk.trace import TracerProvider

        with TracerProvider().get_tracer("model").start_as_current_span("inner") as span:
            return f"{span.parent.trace_id:032x}-{span.parent.span_id:016x}"

    def fail(self, how: str):
        os.write(2, b"/secret/stderr\n")
        errors = {
            "own": Secret("/secret/path"),
            "refused": oakum.BadRequest("Too blue."),
            "full": oakum.OutOfMemory("/secret"),
        }
        values = {
            "nan": [1.0, float("nan")],
            "inf": np.array([np.inf]),
            "object": object(),
            "null": [None, 1.5],
        }
        if how in errors:
            raise errors[how]
        return values[how] if how in values else die(how)

    def hidden(self):
        return "hidden"


EXPOSED = [name for name in vars(Model) if name[0] != "_" and name != "hidden"]


def load_torch(device):
    import torch

    @oakum.batched
    def scale(rows: list[torch.Tensor], kind: list[str] | None = None):
        doubled = torch.stack(rows) * 2
        return doubled.to(getattr(torch, kind[0])) if kind else {"doubled": doubled, "total": doubled.sum(1)}

    return scale
