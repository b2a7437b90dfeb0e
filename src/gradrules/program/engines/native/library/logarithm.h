/* log and its relatives. With x = 2^k z and z near 1, a table has a number `inverse` near 1 / z.
 * Then log(x) = k log(2) - log(inverse) + log1p(r), where r = z inverse - 1 is small.
 */
#include "functions.h"

/* 0.703. The table's 16 intervals start here, so that 1 is in the middle of one. */
#define BITS_OF_LEAST_Z (BITS_OF_ONE - ((uint64_t)19 << 47))
#define MANTISSA_BITS 0x000fffffffffffffu

typedef struct {
    vector k, z, inverse, entry;
    bits power; /* 2^k */
} factored;

INLINE integers is_positive_normal(vector x) { return (x >= 0x1p-1022) & (x < INFINITY); }

INLINE factored factors_of(vector x) {
    bits moved = (bits)x + (BITS_OF_ONE - BITS_OF_LEAST_Z), at = moved >> 48;
    vector k = (vector)(moved >> 52 | (bits)everywhere(ROUNDER)) - (ROUNDER + 1023);
    vector z = (vector)((moved & MANTISSA_BITS) + BITS_OF_LEAST_Z);
    return (factored){k, z, looked_up(LOG_INVERSES, at), looked_up(LOG_TABLE, at), moved & ~MANTISSA_BITS};
}

/* r, rounded once. The inverses have only 26 bits. */
INLINE vector remainder_of(factored f) {
#if HAS_FMA
    return fused(f.z, f.inverse, everywhere(-1));
#else
    return (upper_half(f.z) * f.inverse - 1) + (f.z - upper_half(f.z)) * f.inverse;
#endif
}

INLINE vector log_of(factored f, vector r) {
    vector small = fused(r * r, SERIES(r, LOG_SERIES), plus_times(r, f.k, LN2[1]));
    return plus_times(f.entry, f.k, LN2[0]) + small;
}

/* To about 64 bits, for a positive normal x. */
INLINE extended extended_log(vector x) {
    factored f = factors_of(x);
    extended product = exact_product(f.z, f.inverse), rest = exact_sum(product.head - 1, product.tail);
    vector r = rest.head;
    extended square = exact_product(r, -0.5 * r), first = exact_sum(f.k * LN2[0], f.entry);
    extended second = exact_sum(first.head, r), third = exact_sum(second.head, square.head);
    vector tail = plus_times(first.tail, f.k, LN2[1]) + fused(-r, rest.tail, rest.tail);
    tail += (second.tail + square.tail) + third.tail;
    return exact_sum(third.head, fused(r * r * r, SERIES(r, LONG_LOG_SERIES), tail));
}

INLINE extended extended_times(extended x, vector y) {
    extended product = exact_product(x.head, y);
    return (extended){product.head, fused(x.tail, y, product.tail)};
}

/* The factor has two pieces. The result is close enough that log10(1000) is exactly 3. */
INLINE extended log_times(vector x, const double *factor) {
    extended log = extended_log(x), product = extended_times(log, everywhere(factor[0]));
    return (extended){product.head, plus_times(product.tail, log.head, factor[1])};
}

INLINE vector log_in_base(vector x, const double *factor) {
    extended y = log_times(x, factor);
    return only(is_positive_normal(x), y.head + y.tail);
}

INLINE vector vector_log(vector x) {
    factored f = factors_of(x);
    return only(is_positive_normal(x), log_of(f, remainder_of(f)));
}

INLINE vector vector_log2(vector x) { return log_in_base(x, LOG2_E); }
INLINE vector vector_log10(vector x) { return log_in_base(x, LOG10_E); }

INLINE vector vector_log1p(vector x) {
    vector sum = 1 + x, lost = x - (sum - 1);
    factored f = factors_of(sum);
    vector r = fused(lost * (vector)(2 * BITS_OF_ONE - f.power), f.inverse, remainder_of(f));
    return only((x > -1) & (x < 1e300), times_sign(size_of(log_of(f, r)), x));
}

INLINE vector vector_asinh(vector x) {
    vector square = x * x;
    return times_sign(vector_log1p(size_of(x) + square / (1 + square_root(1 + square))), x);
}

INLINE vector vector_acosh(vector x) {
    vector t = x - 1;
    return only(x >= 1, vector_log1p(t + square_root(fused(t, t, t + t))));
}

INLINE vector vector_atanh(vector x) {
    vector size = size_of(x);
    return only(size < 1, times_sign(0.5 * vector_log1p((size + size) / (1 - size)), x));
}

OF_ONE(log, log)
OF_ONE(log2, log2)
OF_ONE(log10, log10)
OF_ONE(log1p, log1p)
OF_ONE(asinh, asinh)
OF_ONE(acosh, acosh)
OF_ONE(atanh, atanh)
