"""Programs that run inside a sandbox, on its own Python (3.9 or later) and its standard library."""
