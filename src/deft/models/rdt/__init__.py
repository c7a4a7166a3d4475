"""RDT: a diffusion transformer over one action space for all robots."""
