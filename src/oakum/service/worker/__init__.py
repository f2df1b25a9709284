"""A worker: loads the user's model on one device, and serves one request at a time under the guard."""
