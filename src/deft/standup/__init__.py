"""HoST: a humanoid learns to stand up."""
