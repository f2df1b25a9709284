"""The caller's side: the queue, the links to workers, and one thread that listens to them."""
