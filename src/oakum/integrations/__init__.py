"""Ties to other systems. Each module needs the extra of its name, and is imported only on request."""
