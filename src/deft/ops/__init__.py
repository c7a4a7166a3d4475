"""Operations that a GPU runs as one kernel, each defined here in plain PyTorch."""
