"""Policies that improve from their own rollouts: Agentic-VLA and RECAP."""
