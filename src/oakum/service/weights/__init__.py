"""Weights that outlive the workers which use them.

    first worker:  build() ── packing ──> a Share ─────────> the supervisor's Store
    every worker:  object <── opening ─── a Share <──────────┘

A ``Share`` is only descriptors, so the supervisor keeps GPU memory alive without starting CUDA. The first
worker opens its own share just as later ones do, and publishes it only then: whatever goes wrong earlier,
its death included, leaves nothing behind.
"""

from oakum.service.weights.worker import (
    connect,
    explain,
    gpu_bytes,
    is_connected,
    loaded,
    map_again,
    park,
    shared_weights,
    unmap,
)

__all__ = [
    "connect",
    "explain",
    "gpu_bytes",
    "is_connected",
    "loaded",
    "map_again",
    "park",
    "shared_weights",
    "unmap",
]
