"""`overdub`: running functions from rewritten source, so that no derivative gets away."""
