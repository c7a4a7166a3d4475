"""Outside models that Deft only calls."""
