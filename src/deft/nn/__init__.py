"""Network parts that policy families share."""
