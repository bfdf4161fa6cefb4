"""Advantages, the loss, the update and checkpoints."""
