"""Bridges to JAX, PyTorch, autograd and SymPy. Only a bridge imports its framework."""
