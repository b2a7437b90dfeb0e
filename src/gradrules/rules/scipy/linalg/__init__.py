"""`scipy.linalg`. The `overwrite_` options only permit overwriting, so they change nothing here."""
