"""Bridges to JAX, PyTorch, autograd and SymPy. Each imports its framework only when it is imported."""
