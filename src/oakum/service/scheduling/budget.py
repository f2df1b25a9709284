"""Divides a device's ``limit``, less its shared weights, among workers and standbys."""

from dataclasses import dataclass

_PAGE = 2 << 20


@dataclass(frozen=True, slots=True)
class Budget:
    """A standby gets what the first worker needed to load and warm up. The workers share the rest evenly."""

    limit: int
    measured: int

    @property
    def footprint(self) -> int:
        padded = self.measured + self.measured // 16  # No two loads are quite alike.
        return max(1, -(-padded // _PAGE)) * _PAGE

    def places(self, shared: int) -> int:
        """How many processes fit. The first has shown that it does."""
        return max(1, (self.limit - shared) // self.footprint)

    def worker_share(self, shared: int, workers: int, standbys: int) -> int:
        places = self.places(shared)
        workers = min(workers, places)
        standbys = min(standbys, places - workers)
        return max(1, (self.limit - shared - standbys * self.footprint) // workers)
