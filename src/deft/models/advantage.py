"""RECAP's words. A policy that has learned them is always asked for a good action."""

POSITIVE = " Advantage: positive"
