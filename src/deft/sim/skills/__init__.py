"""The skills suite: ten light MuJoCo tasks, each of which needs language, motion, memory, touch or another body."""
