/* SciPy's gammaln and digamma. From 8 on they are Stirling's series. From 1 to 8 they are ratios of
 * polynomials in t = x - 1, times their roots. Below 1, the recurrence leads there with t = x.
 */
#include "logarithm.h"

INLINE vector vector_gammaln(vector x) {
    integers is_small = x < 1, is_large = x >= 8;
    vector log = vector_log(x), t = choose(is_small, x, x - 1);
    vector above = choose(is_large, everywhere(1), SERIES(t, GAMMALN_ABOVE));
    vector ratio = above / choose(is_large, x, SERIES(t, GAMMALN_BELOW)); /* one division for both */
    vector near = fused(t * (t - 1), ratio, choose(is_small, -log, (vector){0}));
    vector rest = fused(ratio, SERIES(ratio * ratio, GAMMALN_SERIES), everywhere(0.4189385332046727));
    return choose(is_large, fused(x - 0.5, log - 1, rest), near); /* that is log(2 pi / e) / 2 */
}

INLINE vector vector_digamma(vector x) {
    integers is_small = x < 1;
    vector t = choose(is_small, x, x - 1), w = 1 / x;
    vector ratio = SERIES(t, DIGAMMA_ABOVE) / SERIES(t, DIGAMMA_BELOW);
    vector near = fused((t - DIGAMMA_ROOT[0]) - DIGAMMA_ROOT[1], ratio, choose(is_small, -w, (vector){0}));
    vector far = fused(-w, fused(w, SERIES(w * w, DIGAMMA_SERIES), everywhere(0.5)), vector_log(x));
    return only(x > 0, choose(x >= 8, far, near));
}

/* These two serve where the formulas do not: x is not positive, subnormal or not finite. */
SHARED double other_gammaln(double x) {
    return isinf(x) ? x : isinf(1 / x) ? INFINITY : lgamma(x); /* the infinities are SciPy's */
}

SHARED double digamma(double x);

SHARED double other_digamma(double x) {
    if (x == 0) return -1 / x;
    if (!(x < 0)) return x;
    double to_root = (x - DIGAMMA_LEFT_ROOT[0]) - DIGAMMA_LEFT_ROOT[1], part = x - rint(x);
    if (fabs(to_root) < 0.0625) return to_root * SERIES(everywhere(to_root), DIGAMMA_LEFT_SERIES)[0];
    if (part == 0 || isinf(x)) return NAN;
    double pi = 2 * HALF_PI[0];
    return digamma(1 - x) - pi / tan(pi * part);
}

OF_ONE(gammaln, other_gammaln)
OF_ONE(digamma, other_digamma)

/* For single numbers, since the C library has neither. */
#define OF_A_NUMBER(name)               \
    SHARED double name(double x) {      \
        BLOCK double block[LANES];      \
        *(vector *)block = everywhere(x); \
        gradrules_##name(block, 1);     \
        return block[0];                \
    }
OF_A_NUMBER(gammaln)
OF_A_NUMBER(digamma)
