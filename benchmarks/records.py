"""What a worker is asked to do, and what it answers."""

from dataclasses import dataclass, field
from statistics import median


@dataclass(frozen=True)
class Job:
    benchmark: str
    allocators: list[str]  # One, unless the benchmark interleaves several in a process.
    adapters: str  # The folder of compiled adapters.
    traces: list[str]
    output: str


@dataclass(frozen=True)
class Row:
    allocator: str
    case: str
    samples: list[float] = field(default_factory=list)
    note: str = ""  # Why there is no sample, or what else to know.

    @property
    def value(self) -> float | None:
        return median(self.samples) if self.samples else None
