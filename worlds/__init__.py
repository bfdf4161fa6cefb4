"""Stateful environments: bridges to them, wrappers around them, simulated tools, and devices."""
