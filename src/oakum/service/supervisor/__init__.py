"""The supervisor: one thread in a process of its own, which never starts CUDA and runs none of the user's code."""
