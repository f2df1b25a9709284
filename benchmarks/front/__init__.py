"""Programs under Oakum, beside the same programs without it."""
