/* sin, cos, tan and their inverses. */
#include "functions.h"

/* Those of r, where |x| = r + quarters * pi / 2. */
typedef struct {
    vector sin, cos;
    bits quarters;
    integers applies;
} turned;

INLINE turned turned_back(vector x) {
    x = size_of(x);
    vector rounded = plus_times(everywhere(ROUNDER), x, 1 / HALF_PI[0]), n = rounded - ROUNDER;
#if HAS_FMA
    vector r = plus_times(plus_times(plus_times(x, n, -HALF_PI[0]), n, -HALF_PI[1]), n, -HALF_PI[2]);
#else
    /* Up to 2^20, n times a short piece is exact. */
    extended near = exact_sum(x - n * SHORT_HALF_PI[0], n * -SHORT_HALF_PI[1]);
    vector r = near.head + ((near.tail - n * SHORT_HALF_PI[2]) - n * SHORT_HALF_PI[3]);
#endif
    vector z = r * r, one = everywhere(1);
    vector sin = fused(r * z, SERIES(z, SIN_SERIES), r);
    vector cos = fused(z, fused(z, SERIES(z, COS_SERIES), everywhere(-0.5)), one);
    return (turned){sin, cos, (bits)rounded, x < (HAS_FMA ? 1e9 : 1e6)};
}

INLINE integers is_odd(bits n) { return -(integers)(n & 1); }

INLINE vector sine_after(turned t, bits quarters) {
    return only(t.applies, times_sign(choose(is_odd(quarters), t.cos, t.sin), (vector)(quarters << 62)));
}

INLINE vector vector_sin(vector x) {
    turned t = turned_back(x);
    return times_sign(sine_after(t, t.quarters), x);
}

INLINE vector vector_cos(vector x) {
    turned t = turned_back(x);
    return sine_after(t, t.quarters + 1);
}

INLINE vector vector_tan(vector x) {
    turned t = turned_back(x);
    integers odd = is_odd(t.quarters);
    return only(t.applies, times_sign(choose(odd, -t.cos, t.sin) / choose(odd, t.sin, t.cos), x));
}

/* The angle is a multiple of pi / 4, plus or minus the arctangent of a ratio of at most 1/2. */
INLINE vector vector_atan2(vector y, vector x) {
    vector up = size_of(y), along = size_of(x), zero = {0};
    integers is_steep = up > along + along, is_flat = along >= up + up;
    vector above = choose(is_flat, up, choose(is_steep, -along, up - along));
    vector below = choose(is_flat, along, choose(is_steep, up, up + along));
    vector r = above / below, z = r * r, rest = fused(r * z, SERIES(z, ATAN_SERIES), r);
    vector quarters = choose(is_flat, zero, choose(is_steep, zero + 1, zero + 0.5));
    quarters = choose(x < 0, 2 - quarters, quarters), rest = choose(x < 0, -rest, rest);
    vector angle = plus_times(plus_times(rest, quarters, HALF_PI[1]), quarters, HALF_PI[0]);
    return only(below < 1e300, times_sign(angle, y));
}

INLINE vector other_side(vector x) { return square_root((1 - x) * (1 + x)); }

INLINE vector vector_atan(vector x) { return vector_atan2(x, everywhere(1)); }
INLINE vector vector_asin(vector x) { return vector_atan2(x, other_side(x)); }
INLINE vector vector_acos(vector x) { return vector_atan2(other_side(x), x); }

OF_ONE(sin, sin)
OF_ONE(cos, cos)
OF_ONE(tan, tan)
OF_TWO(atan2, atan2)
OF_ONE(atan, atan)
OF_ONE(asin, asin)
OF_ONE(acos, acos)
