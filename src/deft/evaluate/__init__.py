"""Rollouts, scores and reports."""
