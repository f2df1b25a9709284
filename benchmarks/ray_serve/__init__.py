"""Time to the next good answer in Ray Serve, with and without Oakum."""
