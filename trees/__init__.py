"""Records of calls and rollouts, their lineage, and the token forest that a model computes on."""
