"""The native engine: lower to a graph, fuse it into kernels, and run them from a table."""
