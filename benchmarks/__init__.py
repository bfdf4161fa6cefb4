"""Each benchmark is `python -m benchmarks.NAME`, and times its baseline in the same run."""
