"""One policy for many robots, over the protocols that their clients already speak."""
