"""Co-NavGPT2: a team of robots finds an object."""
