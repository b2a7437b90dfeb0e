import runpy
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_fits_match_their_references():
    example = runpy.run_path(str(EXAMPLES / "fit_real_data.py"))
    np.testing.assert_allclose(*example["fit_logistic"](), rtol=0, atol=1e-5)
    np.testing.assert_allclose(*example["fit_nile"](), rtol=1e-4)
