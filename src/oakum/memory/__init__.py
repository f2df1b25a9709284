"""Settings, caches, ``install`` and handle pools. This layer speaks of devices by index."""
