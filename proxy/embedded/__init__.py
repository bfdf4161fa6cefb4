"""An engine for a CPU or one GPU, on plain `transformers`."""
