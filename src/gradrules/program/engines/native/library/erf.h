/* The error function and its complement. */
#include "exponential.h"

/* For x >= 0. The square must be exact, since exp would magnify its error. */
INLINE vector upper_tail(vector x) {
    x = at_most(x, 28);
    return exp_of_extended(exact_product(x, -x)) * (SERIES(x, ERFC_ABOVE) / SERIES(x, ERFC_BELOW));
}

INLINE vector vector_erf(vector x) {
    vector size = size_of(x), near = fused(size, SERIES(x * x, ERF_SERIES), size);
    return times_sign(choose(size < 1, near, 1 - upper_tail(at_most(size, 6))), x);
}

INLINE vector vector_erfc(vector x) {
    vector tail = upper_tail(size_of(x));
    return choose(x < 0, 2 - tail, tail);
}

OF_ONE(erf, erf)
OF_ONE(erfc, erfc)
