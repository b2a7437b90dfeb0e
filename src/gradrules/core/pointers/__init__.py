"""Where a compiled function of scalars is, and how C must call it."""
