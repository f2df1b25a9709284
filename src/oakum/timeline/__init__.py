"""A timeline of memory, calls and events, in the Chrome trace format."""
