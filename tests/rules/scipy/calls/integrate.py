import numpy as np
from scipy import integrate

from . import Call

CALLS = [
    Call("integrate.trapezoid", lambda p: integrate.trapezoid(np.sin(p), p**2), [0.2, 0.7, 1.3]),
]
