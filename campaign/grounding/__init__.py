"""Grounding benchmarks: ask a model where to act on a screenshot, judge its replies, and make a table."""
