"""Generated homes, and wheeled robots in them."""
