/* Powers and roots. */
#include "exponential.h"
#include "logarithm.h"

INLINE vector vector_pow(vector x, vector y) {
    extended log = extended_times(extended_log(x), y);
    return only(is_positive_normal(x) & (size_of(log.head) < 800), exp_of_extended(log));
}

INLINE vector vector_cbrt(vector x) {
    vector size = size_of(x);
    return only(is_positive_normal(size), times_sign(exp_of_extended(log_times(size, THIRD)), x));
}

INLINE vector vector_hypot(vector x, vector y) {
    vector square = fused(x, x, y * y);
    return only((square > 1e-290) & (square < INFINITY), square_root(square));
}

OF_TWO(pow, pow)
OF_ONE(cbrt, cbrt)
OF_TWO(hypot, hypot)
