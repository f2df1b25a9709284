"""Ray Serve replicas and Ray Data actors that each hold a ``Service``, on the GPUs that Ray gave them.

Ray places and scales them. A fault is repaired inside the one that met it, which Ray would not notice: an
actor whose context is dead is still alive.
"""

import importlib.util

if importlib.util.find_spec("ray") is None:
    raise ModuleNotFoundError("This needs Ray. Install it with: pip install 'oakum[ray]'", name="ray")

from oakum.integrations.ray.batches import map_batches
from oakum.integrations.ray.serving import deployment

__all__ = ["deployment", "map_batches"]
