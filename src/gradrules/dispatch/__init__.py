"""Finding the rule for a call: libraries, installed packages, wrappers and pickling."""
