/* exp and its relatives. With n a multiple of 1/16, exp(x) = 2^n exp(r), where r is small. */
#include "functions.h"

typedef struct {
    vector n, r;
    bits sixteenths; /* 16 n, in the lowest bits */
} exponent;

INLINE exponent exponent_of(vector x) {
    vector rounded = plus_times(everywhere(ROUNDER / 16), x, LOG2_E[0]), n = rounded - ROUNDER / 16;
    return (exponent){n, plus_times(plus_times(x, n, -LN2[0]), n, -LN2[1]), (bits)rounded};
}

/* y * 2^floor(n), which may overflow or be subnormal. */
INLINE vector times_power(vector y, exponent e) {
#if LANES == 8
    return INSTRUCTION("vscalefpd", y, e.n);
#else
    bits half = e.sixteenths >> 5 << 52, rest = (e.sixteenths >> 4 << 52) - half;
    return y * (vector)(half + BITS_OF_ONE) * (vector)(rest + BITS_OF_ONE);
#endif
}

INLINE vector exp_of(exponent e) {
    vector entry = looked_up(EXP_TABLE, e.sixteenths);
    return times_power(fused(entry, fused(e.r * e.r, SERIES(e.r, EXP_SERIES), e.r), entry), e);
}

/* exp(x) divided by its entry of the table, less 1. */
INLINE vector beyond_entry(exponent e) {
    vector tail = looked_up(EXP_TAILS, e.sixteenths);
    return e.r + fused(e.r * e.r, SERIES(e.r, EXPM1_SERIES), tail);
}

/* Within little more than half an ulp, so a result that is a double comes out exactly. */
INLINE vector exp_of_extended(extended x) {
    exponent e = exponent_of(x.head);
    e.r += x.tail;
    vector entry = looked_up(EXP_TABLE, e.sixteenths);
    return times_power(fused(entry, beyond_entry(e), entry), e);
}

/* For x within 700 of zero. */
INLINE vector moderate_expm1(vector x) {
    exponent e = exponent_of(x);
    vector entry = (vector)((bits)looked_up(EXP_TABLE, e.sixteenths) + (e.sixteenths >> 4 << 52));
    return fused(entry, beyond_entry(e), entry - 1);
}

INLINE vector vector_exp(vector x) { return exp_of(exponent_of(at_most(at_least(x, -800), 800))); }

INLINE vector vector_exp2(vector x) {
    x = at_most(at_least(x, -1200), 1200);
    vector rounded = x + ROUNDER / 16, n = rounded - ROUNDER / 16;
    return exp_of((exponent){n, (x - n) * (LN2[0] + LN2[1]), (bits)rounded});
}

INLINE vector vector_expm1(vector x) {
    return only(x < 700, times_sign(size_of(moderate_expm1(at_least(x, -40))), x));
}

INLINE vector vector_tanh(vector x) {
    vector size = at_most(size_of(x), 20), t = moderate_expm1(size + size), y = t / (t + 2);
    vector half = 0.5 * t; /* y = half - half * y, which damps the errors of a small y */
    return times_sign(choose(t < 1, fused(-half, y, half), y), x);
}

INLINE vector vector_sinh(vector x) {
    vector size = size_of(x), t = moderate_expm1(size);
    return only(size < 700, times_sign(0.5 * (t + t / (t + 1)), x));
}

INLINE vector vector_cosh(vector x) {
    vector size = size_of(x), e = exp_of(exponent_of(size));
    return only(size < 700, plus_times(0.5 / e, e, 0.5));
}

OF_ONE(exp, exp)
OF_ONE(exp2, exp2)
OF_ONE(expm1, expm1)
OF_ONE(tanh, tanh)
OF_ONE(sinh, sinh)
OF_ONE(cosh, cosh)
