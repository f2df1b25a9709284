"""Devices: naming and choosing them, moving arrays between them, and saying who holds their memory."""
