"""A worker's use of its device: its part of the limit, and memory that it has kept."""

import os
import time
from typing import Any

from oakum import _native
from oakum.core.classification import Fault
from oakum.core.errors import OutOfMemory
from oakum.core.events import Event, on_event
from oakum.devices.device import Device, set_default, total_memory, use
from oakum.memory import caches, counted, notices
from oakum.memory.install import install
from oakum.memory.settings import configure
from oakum.recovery import leftovers
from oakum.service import ledgers, processes
from oakum.service.board import ALLOWANCE, MUST_WAIT, UNSETTLED

# A reading takes some tens of microseconds, so a quick request is judged by one from shortly before it.
_READING_LASTS_NS = 20_000_000
_SMALLEST_LIMIT = 512


class DeviceMemory:
    def __init__(self, device: Device, board: memoryview, most_on_host: int | None = None) -> None:
        self.device, self._board, self.most_on_host = device, board, most_on_host
        self.is_gpu = device.type == "cuda"
        self.limit: int | None = None
        self.ran_out = False
        """Whether memory has run out since ``kept_memory`` was last asked."""
        self._shared, self._is_loading = 0, True
        self._allowance: int | None = None
        self._held = self._kept = self._read_at = 0

    def set_up(self, settings: dict[str, Any]) -> None:
        if not self.is_gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        else:
            ledgers.open_own()
            if _native.idle_setting():
                notices.listen()
        if settings:
            install(**settings)
        if self.is_gpu:
            # Before anything asks what GPUs there are, which would otherwise take a process of its own.
            try:
                _native.bind_thread(self.device._ordinal)
            except OutOfMemory:
                self.wait_for_room()
        self.wait_for_room()
        set_default(self.device)
        use(self.device)
        if self.is_gpu and "spill" in settings:
            _native.device_memory(self.device._ordinal)  # A GPU that cannot spill says so at its first use.
        if "limit" in settings:
            self.limit = _native.pool_limit(self.device._ordinal, total_memory(self.device))
        self.note_shared(0)
        on_event(self._notice)

    def wait_for_room(self) -> None:
        """Waits until the workers that have gone no longer hold memory."""
        while self._board[MUST_WAIT] and (self.is_gpu or self.limit is not None):
            time.sleep(0.002)

    def note_shared(self, size: int) -> None:
        self._shared = size
        self.apply_allowance()
        self._show_limit()

    def note_loaded(self) -> None:
        self._is_loading = False
        self._show_limit()

    def _show_limit(self) -> None:
        """Every worker loads on the card that the first one saw, so that all size themselves alike."""
        if self.is_gpu and self.limit is not None:
            for_free = max(self.limit - self._shared, _SMALLEST_LIMIT) if self._is_loading else 0
            _native.show_limit(self.device._ordinal, self.limit, for_free)

    def apply_allowance(self) -> None:
        if self.limit is None:
            return
        allowance = max(min(self._board[ALLOWANCE] or self.limit, self.limit - self._shared), _SMALLEST_LIMIT)
        if allowance != self._allowance:
            self._allowance = allowance
            configure(self.device._ordinal, {"limit": allowance})
            if self.footprint() > allowance:  # What a cache holds now is meant for another worker.
                caches.empty_cache(self.device._ordinal)

    def is_too_large(self) -> bool:
        return self.most_on_host is not None and processes.own_memory(os.getpid()) > self.most_on_host

    def footprint(self) -> int:
        """Live and cached bytes. Caches do not shrink, so this is about the most that it has needed."""
        return caches.footprint(self.device._ordinal)

    def take_reading(self, now: int) -> None:
        # While contexts come and go the figure would be wrong, and the driver slow to give it.
        if now - self._read_at > _READING_LASTS_NS and not (self._board[UNSETTLED] and self._read_at):
            self._held, self._read_at = self._holding(), now

    def kept_memory(self) -> int:
        """The bytes that running out of memory has left held, or 0 if they are too few to matter."""
        self.ran_out = False
        if not self.is_gpu:
            return 0
        leftovers.tidy(self.device, collect=self._holding() > self._held)
        held = self._holding()
        # Summed, so that a slow leak is caught too.
        self._kept, self._held = max(0, self._kept + held - self._held), held
        return self._kept if leftovers.is_worth_reclaiming(self.device, self._kept) else 0

    def _holding(self) -> int:
        """The card's figure also moves with other processes, so it serves only if libraries go uncounted."""
        measure = caches.live_bytes if counted.binds_libraries() else caches.held_bytes
        return measure(self.device._ordinal)

    def _notice(self, event: Event) -> None:
        self.ran_out = self.ran_out or event.reason == Fault.out_of_memory
