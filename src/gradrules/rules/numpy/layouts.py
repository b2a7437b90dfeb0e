"""The functions whose results lie otherwise in memory than those of their composites."""

import numpy as np

from gradrules.core import builtin

builtin.describe(
    *(np.choose, np.compress, np.delete, np.insert, np.pad, np.repeat, np.select, np.take),
    *(np.tile, np.unique, np.cross, np.einsum, np.gradient, np.polyval, np.linalg.matrix_power),
    *(np.median, np.percentile, np.quantile, np.nanmedian, np.nanpercentile, np.nanquantile),
    asks_layout=True,
)
