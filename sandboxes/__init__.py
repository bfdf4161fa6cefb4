"""Isolation and harnesses: given files and a command, run it where it can do no harm."""
