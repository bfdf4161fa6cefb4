"""vLLM as the engine, through its public HTTP API: no patches, and no import of it here."""
