"""``oakum.Service`` beside its peers."""
