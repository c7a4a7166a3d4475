"""pi0, pi0.5 and pi0-FAST: one model with options."""
