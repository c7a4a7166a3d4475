"""LeRobot datasets: reading, writing and windows."""
