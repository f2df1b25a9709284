"""Tools for testing recovery code, with a GPU or without one."""

from oakum.testing.services import inline
from oakum.testing.trouble import contexts, fault, hog, stall

__all__ = ["contexts", "fault", "hog", "inline", "stall"]
