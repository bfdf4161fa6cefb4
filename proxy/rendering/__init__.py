"""Messages to tokens and back. Sampled tokens are continued from, and never tokenised again."""
