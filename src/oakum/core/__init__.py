"""What every layer shares: errors, their classification, events and sizes."""
