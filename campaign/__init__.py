"""The campaign file, tasks, scheduling, the ledger, and what users read of a run."""
