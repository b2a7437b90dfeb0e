/* Powers and roots. */
#include "exponential.h"
#include "logarithm.h"

INLINE vector vector_pow(vector x, vector y) {
    vector size = size_of(x), rounded = y + ROUNDER;
    integers is_real = (x > 0) | ((rounded - ROUNDER == y) & (size_of(y) < 0x1p50));
    extended log = extended_times(extended_log(size), y);
    vector power = times_sign(exp_of_extended(log), (vector)((bits)x & (bits)rounded << 63));
    return only(is_real & is_positive_normal(size) & (size_of(log.head) < 800), power);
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
