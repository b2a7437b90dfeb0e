"""`scipy.stats`. Its source is followed, and these rules fill the gaps."""
