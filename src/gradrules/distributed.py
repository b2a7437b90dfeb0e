"""One objective over many machines, on Dask."""

from gradrules.operators.shards import sum_over

__all__ = ["sum_over"]
