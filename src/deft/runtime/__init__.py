"""Checkpoints, policies, sessions and the engine that runs them."""
