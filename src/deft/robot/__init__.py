"""What a robot senses and does, and how its numbers are scaled."""
