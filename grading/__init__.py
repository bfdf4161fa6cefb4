"""Verifiers: from a finished workspace to a reward."""
