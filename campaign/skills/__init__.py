"""Skills: notes that a model writes from rollouts, and that go into later prompts. No weight changes."""
