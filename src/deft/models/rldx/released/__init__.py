"""RLWRLD's checkpoint layout. Its file, key and tensor names appear nowhere else."""
