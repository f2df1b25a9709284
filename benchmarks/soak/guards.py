"""Guarded calls in the soak's own process, which contend for slots and for the pool's limit."""

import asyncio
import contextlib
import random
import threading
from collections import Counter

import oakum
from benchmarks.soak import engines, scarcity
from benchmarks.soak.lanes import Part, wait_until
from benchmarks.soak.machine import ABSURD, KIB, MIB
from benchmarks.soak.model import Refused
from benchmarks.soak.scarcity import LIMIT

_SLOTS = 2
_MOST_ACALLS = 24


class Guards(Part):
    name = "guards"

    def __init__(self, stage):
        self._audit, self._patience = stage.audit, stage.patience
        self._lock, self._seated = threading.Lock(), Counter()
        name, slots = engines.choose("cupy"), oakum.Slots(_SLOTS)
        self._engine = oakum.per_device(lambda device: engines.start(name, device))

        self._plain = oakum.guard(self._seated_work, slots=slots, devices="all")
        self._inner = oakum.guard(self._work, slots=slots)
        self._outer = oakum.guard(self._nesting, slots=slots, devices="all")
        self._impatient = oakum.guard(self._seated_work, slots=slots, wait=0)
        self._overflowing = oakum.guard(self._seated_work, slots=slots, cpu_slots=_SLOTS, fallback=True)
        self._weighed = oakum.guard(self._work, cost=lambda rows, ticket, scratch: scratch, devices="all")
        self._halving = oakum.guard(self._greedy, split="rows", devices="all")
        self._uncapped = oakum.guard(self._work)
        self._slots = slots

    def lanes(self):
        ordinary = [self.plain, self.nested, self.overflow, self.cost, self.acall, self.exception]
        short = [self.split, self.retry, self.out_of_memory, self.too_large, self.fall_back, self.busy]
        return {
            "first": (ordinary, 0.003),
            "second": ([*ordinary, self.crowd], 0.003),
            "greedy": (short, 0.15),
        }

    def wait_ready(self):
        """Idle acall threads are kept, so their number is fixed by starting more than any scene will need."""
        self.crowd(random.Random(0), _MOST_ACALLS)

    def come_to_rest(self):
        def busy():
            guards = [each for each in vars(self).values() if hasattr(each, "stats")]
            return [stats for each in guards if (stats := each.stats()).running or stats.waiting]

        self._audit.require(wait_until(lambda: not busy(), self._patience), f"Calls remain: {busy()}")
        self._engine.clear()

    # What is guarded

    def _work(self, rows, ticket, scratch=MIB):
        held = oakum.allocate(scratch() if callable(scratch) else scratch)
        answer = self._engine().look_up(rows, ticket)
        held.free()
        return answer

    def _seated_work(self, rows, ticket, scratch=MIB):
        with self._counted():
            return self._work(rows, ticket, scratch)

    def _nesting(self, rows, ticket):
        with self._counted():
            return self._inner(rows, ticket)

    def _greedy(self, rows, ticket):
        return self._work(rows, ticket, len(rows) * LIMIT // 16)

    @contextlib.contextmanager
    def _counted(self):
        device = oakum.current()
        with self._lock:
            self._seated[device] += 1
            self._audit.require(self._seated[device] <= _SLOTS, f"{device} had more calls than slots.")
        try:
            yield
        finally:
            with self._lock:
                self._seated[device] -= 1

    # Scenes

    def plain(self, chance):
        self._call("plain", self._plain, chance)

    def nested(self, chance):
        self._call("nested", self._outer, chance)

    def overflow(self, chance):
        self._call("overflow", self._overflowing, chance)

    def cost(self, chance):
        self._call("cost", self._weighed, chance, chance.randint(1, 4 * MIB))

    def exception(self, chance):
        def refuse():
            raise Refused("on purpose")

        self._call("exception", self._plain, chance, refuse, raises=Refused, word="on purpose")

    def acall(self, chance):
        async def several():
            tasks = [
                asyncio.create_task(self._await(self._plain, *self._begin("acall", chance))) for _ in range(6)
            ]
            await asyncio.sleep(chance.choice([0, 0.001]))
            chance.choice(tasks).cancel()
            await asyncio.gather(*tasks)

        asyncio.run(several())

    def crowd(self, chance, count=4):
        """Calls with no slots, none of which ends until all have begun."""
        arrived = threading.Event()
        everyone = threading.Barrier(count, arrived.set, self._patience)

        def scratch():
            if not arrived.is_set():  # A call that is retried must not wait again.
                everyone.wait()
            return KIB

        async def several():
            await asyncio.gather(
                *(self._await(self._uncapped, *self._begin("crowd", chance), scratch) for _ in range(count))
            )

        asyncio.run(several())

    def split(self, chance):
        with scarcity.shortage.cast():
            self._call("split", self._halving, chance)

    def retry(self, chance):
        sizes = iter([ABSURD])
        self._call("retry", self._plain, chance, lambda: next(sizes, MIB))

    def out_of_memory(self, chance):
        def hoard():
            held = [oakum.allocate(LIMIT * 5 // 8)]
            return len(held) * oakum.allocate(LIMIT * 5 // 8).size

        with scarcity.shortage.cast():
            self._call("out_of_memory", self._plain, chance, hoard, raises=oakum.OutOfMemory, word="cuda:")

    def too_large(self, chance):
        self._call("too_large", self._weighed, chance, 2 * LIMIT, raises=oakum.TooLarge, word="cuda:")

    def fall_back(self, chance):
        def scratch():
            return MIB if oakum.current() == oakum.cpu() else ABSURD

        self._call("fall_back", self._overflowing, chance, scratch)

    def busy(self, chance):
        """Other threads hold every slot, so one call is refused and another overflows to the CPU."""
        seated, done = threading.Semaphore(0), threading.Event()

        def sit():
            with self._slots:
                seated.release()
                done.wait()

        sitters = [threading.Thread(target=sit, daemon=True) for _ in range(_SLOTS)]
        try:
            for sitter in sitters:
                sitter.start()
                self._audit.require(seated.acquire(timeout=self._patience), "A slot has been lost.")
            self._call("busy", self._impatient, chance, raises=oakum.Busy)
            self._call("overflow", self._overflowing, chance)
        finally:
            done.set()
        for sitter in sitters:
            sitter.join()

    def _begin(self, kind, chance, **expectations):
        rows = engines.some_rows(chance)
        entry = self._audit.begin(f"{self.name}.{kind}", excuse=scarcity.excuse(), **expectations)
        entry.answer = engines.looked_up(rows, entry.ticket)
        return entry, rows

    def _call(self, kind, guarded, chance, *more, **expectations):
        entry, rows = self._begin(kind, chance, **expectations)
        self._audit.watch(entry, guarded, rows, entry.ticket, *more)

    async def _await(self, guarded, entry, rows, *more):
        try:
            self._audit.answered(entry, await guarded.acall(rows, entry.ticket, *more))
        except asyncio.CancelledError:
            entry.kind = f"{self.name}.cancel"
            self._audit.cancelled(entry)
        except Exception as error:
            self._audit.failed(entry, error)
