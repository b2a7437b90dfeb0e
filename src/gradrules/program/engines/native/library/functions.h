/* How a formula of vectors becomes a block function, and what the formulas share.
 *
 * A formula has no branches, so an element's result does not depend on its neighbours. It gives NaN
 * wherever it does not apply, and a scalar function then computes those lanes again.
 */
#include "vectors.h"
#include "coefficients.h"

#if defined(__FMA__) || defined(__AVX512F__) || defined(__aarch64__)
#define HAS_FMA 1
#else
#define HAS_FMA 0
#endif
#define SIGN_BIT 0x8000000000000000u
#define BITS_OF_ONE 0x3ff0000000000000u
/* Adding this rounds to a whole number, which is then in the lowest bits. */
#define ROUNDER 0x1.8p52

typedef uint64_t bits __attribute__((vector_size(8 * LANES)));

/* A number with about twice the digits: the sum of the two. */
typedef struct {
    vector head, tail;
} extended;

INLINE vector only(integers applies, vector y) { return choose(applies, y, everywhere(NAN)); }
INLINE vector size_of(vector x) { return (vector)((bits)x & ~SIGN_BIT); }
INLINE vector times_sign(vector y, vector x) { return (vector)((bits)y ^ ((bits)x & SIGN_BIT)); }
INLINE vector plus_times(vector c, vector a, double b) { return fused(a, everywhere(b), c); }

/* Single instructions are written as assembly, since compilers name their builtins differently,
 * and <immintrin.h> takes longer to parse than most programs take to compile. */
#if LANES > 2
#define INSTRUCTION(name, a, b) \
    ({ vector out; __asm__(name " %2, %1, %0" : "=v"(out) : "v"(a), "v"(b)); out; })
#endif

/* Both keep a NaN. */
#if LANES > 2
INLINE vector at_least(vector x, double low) { return INSTRUCTION("vmaxpd", everywhere(low), x); }
INLINE vector at_most(vector x, double high) { return INSTRUCTION("vminpd", everywhere(high), x); }
#else
INLINE vector at_least(vector x, double low) { return choose(x < low, everywhere(low), x); }
INLINE vector at_most(vector x, double high) { return choose(x > high, everywhere(high), x); }
#endif

INLINE vector square_root(vector x) {
#if LANES > 2
    __asm__("vsqrtpd %0, %0" : "+v"(x));
    return x;
#else
    return (vector){__builtin_sqrt(x[0]), __builtin_sqrt(x[1])};
#endif
}

INLINE int has_nan_lane(vector y) {
#if LANES == 8
    return __builtin_ia32_cmppd512_mask(y, y, 3 /* unordered */, -1, 4);
#elif LANES == 4
    return __builtin_ia32_movmskpd256((vector)(y != y));
#else
    return __builtin_isunordered(y[0], y[1]);
#endif
}

/* One of 16 entries, by the lowest four bits. */
INLINE vector looked_up(const double *table, bits at) {
#if LANES == 8
    __asm__("vpermi2pd %2, %1, %0" : "+v"(at) : "v"(*(const vector *)table), "v"(*(const vector *)(table + 8)));
    return (vector)at;
#elif LANES == 4
    at &= 15;
    return (vector){table[at[0]], table[at[1]], table[at[2]], table[at[3]]};
#else
    return (vector){table[at[0] & 15], table[at[1] & 15]};
#endif
}

/* The even and the odd terms are summed apart, which halves the latency. */
INLINE vector series_of(vector x, const double *c, int count) {
    vector square = x * x, sums[2];
    sums[(count - 1) & 1] = everywhere(c[count - 1]), sums[count & 1] = everywhere(c[count - 2]);
    UNROLLED for (int i = count - 3; i >= 0; i--) sums[i & 1] = fused(sums[i & 1], square, everywhere(c[i]));
    return fused(sums[1], x, sums[0]);
}
#define SERIES(x, coefficients) series_of(x, coefficients, sizeof coefficients / sizeof(double))

/* The first 26 bits, so that products of two such are exact. */
INLINE vector upper_half(vector x) { return (vector)((bits)x & 0xfffffffff8000000u); }

INLINE extended exact_product(vector a, vector b) {
    vector head = a * b;
#if HAS_FMA
    return (extended){head, fused(a, b, -head)};
#else
    vector a1 = upper_half(a), a2 = a - a1, b1 = upper_half(b), b2 = b - b1;
    return (extended){head, (((a1 * b1 - head) + a1 * b2) + a2 * b1) + a2 * b2};
#endif
}

/* For when `large` is zero or no smaller than `small`. */
INLINE extended exact_sum(vector large, vector small) {
    vector head = large + small;
    return (extended){head, (large - head) + small};
}

/* The lanes past the end could hold anything, and some numbers are slow. */
INLINE vector next_lanes(const double *x, int64_t n) {
    vector v = *(const vector *)x;
    return __builtin_expect(n < LANES, 0) ? choose(first_lanes(n), v, everywhere(1)) : v;
}

/* The mending is outside the inner loop, since a call there would drive constants from registers. */
#define BLOCK_LOOP(formula, scalar, advance)                                  \
    while (n > 0) {                                                           \
        vector result;                                                        \
        while (result = formula, __builtin_expect(!has_nan_lane(result), 1)) { \
            *(vector *)x = result, advance;                                   \
            if ((n -= LANES) <= 0) return;                                    \
        }                                                                     \
        BLOCK double found[LANES];                                            \
        *(vector *)found = result;                                            \
        for (int i = 0, count = n < LANES ? n : LANES; i < count; i++)        \
            x[i] = found[i] == found[i] ? found[i] : scalar;                  \
        advance, n -= LANES;                                                  \
    }

/* These define gradrules_NAME from the formula vector_NAME. */
#define OF_ONE(name, scalar)                                                  \
    SHARED void gradrules_##name(double *x, int64_t n) {                      \
        BLOCK_LOOP(vector_##name(next_lanes(x, n)), scalar(x[i]), x += LANES) \
    }
#define OF_TWO(name, scalar)                                                                \
    SHARED void gradrules_##name(double *x, const double *y, int64_t n) {                   \
        BLOCK_LOOP(vector_##name(next_lanes(x, n), next_lanes(y, n)), scalar(x[i], y[i]), \
                   (x += LANES, y += LANES))                                                \
    }
