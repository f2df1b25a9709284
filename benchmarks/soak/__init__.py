"""A seeded chaos run over guards, services, handles and the pool, which checks every answer."""
