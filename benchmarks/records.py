"""What a worker is asked to do, what it answers, and the results file that holds the answers."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.traces import Trace

OUT_OF_MEMORY = "out of memory"


@dataclass(frozen=True)
class Job:
    benchmark: str
    allocators: tuple[str, ...]  # One, unless the benchmark interleaves several in a process.
    adapters: Path  # The folder of compiled adapters.
    traces: list[Trace]


@dataclass(frozen=True)
class Row:
    allocator: str
    case: str
    samples: list[float] = field(default_factory=list)
    note: str = ""  # Why there is no sample, or what else to know.

    @property
    def value(self) -> float | None:
        return median(self.samples) if self.samples else None


@dataclass
class Measurement:
    """One job's outcome. A job that failed keeps the rows that it had finished."""

    benchmark: str
    allocators: list[str]
    rows: list[Row]
    seconds: float
    error: str = ""


@dataclass
class Results:
    machine: dict[str, str]
    measurements: list[Measurement] = field(default_factory=list)

    def table(self, benchmark: str) -> dict[str, dict[str, Row]]:
        """Rows by case, then by allocator."""
        cases: dict[str, dict[str, Row]] = {}
        for measurement in self.measurements:
            if measurement.benchmark == benchmark:
                for row in measurement.rows:
                    cases.setdefault(row.case, {})[row.allocator] = row
        return cases

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")


def _load(path: Path) -> Results:
    try:
        data = json.loads(path.read_text())
        measurements = [
            Measurement(**{**each, "rows": [Row(**row) for row in each["rows"]]})
            for each in data["measurements"]
        ]
        return Results({"gpu": data["machine"]["gpu"], **data["machine"]}, measurements)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a results.json of these benchmarks: {error!r}") from None


def load_results(paths: list[Path]) -> Results:
    """Each file, or folder that holds one, replaces what earlier ones say about the jobs that it ran."""
    merged, *others = (_load(path / "results.json" if path.is_dir() else path) for path in paths)
    for path, later in zip(paths[1:], others, strict=True):
        if later.machine["gpu"] != merged.machine["gpu"]:
            raise ValueError(f"{path} was measured on {later.machine['gpu']}, not {merged.machine['gpu']}")
        redone = [(each.benchmark, each.allocators) for each in later.measurements]
        kept = [each for each in merged.measurements if (each.benchmark, each.allocators) not in redone]
        machine = {**later.machine, "runs": f"{len(paths)}, merged"}
        merged = Results(machine, kept + later.measurements)
    return merged
