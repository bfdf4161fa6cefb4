"""Programs that run in a sandbox, on its Python and the standard library."""
