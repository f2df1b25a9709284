"""Tools for testing recovery code, with a GPU or without one."""
