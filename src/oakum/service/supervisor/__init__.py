"""The supervisor: a process with one thread, which never starts CUDA and runs none of the user's code."""
