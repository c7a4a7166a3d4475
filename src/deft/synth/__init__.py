"""More data from few demonstrations."""
