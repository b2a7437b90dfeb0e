/* What block functions share. They use the vector extensions of GCC and Clang.
 *
 * A block is an array that is declared with BLOCK, and has room for a whole number of vectors.
 */
#if defined(__AVX512F__)
#define LANES 8
#elif defined(__AVX__)
#define LANES 4
#else
#define LANES 2
#endif
#define BLOCK __attribute__((aligned(8 * LANES)))
#define INLINE static inline __attribute__((always_inline, unused))
#define SHARED static __attribute__((noinline, unused))

typedef double vector __attribute__((vector_size(8 * LANES), aligned(8), may_alias));
typedef int64_t integers __attribute__((vector_size(8 * LANES), aligned(8), may_alias));

INLINE vector everywhere(double x) { return x - (vector){0}; }

/* A mask is what a comparison of vectors gives. */
INLINE vector choose(integers mask, vector yes, vector no) {
    return (vector)((mask & (integers)yes) | (~mask & (integers)no));
}

/* Whether each lane is among the first n. */
INLINE integers first_lanes(int64_t n) {
    static const int64_t places[8] = {0, 1, 2, 3, 4, 5, 6, 7};
    return *(const integers *)places < n;
}

/* a * b + c, rounded once where the processor can. Kernels are compiled never to do so unasked. */
INLINE vector fused(vector a, vector b, vector c) {
#if defined(__clang__)
#pragma clang fp contract(on)
    return a * b + c;
#elif defined(__AVX512F__)
    return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
#elif defined(__FMA__)
    return __builtin_ia32_vfmaddpd256(a, b, c);
#elif defined(__aarch64__)
    return (vector){__builtin_fma(a[0], b[0], c[0]), __builtin_fma(a[1], b[1], c[1])};
#else
    return a * b + c;
#endif
}

INLINE double sum_of_lanes(vector v) {
    typedef double two __attribute__((vector_size(16)));
#if LANES == 8
    typedef double four __attribute__((vector_size(32)));
    union { vector whole; four halves[2]; } eight = {v};
    union { four whole; two halves[2]; } u = {eight.halves[0] + eight.halves[1]};
    two pair = u.halves[0] + u.halves[1];
#elif LANES == 4
    union { vector whole; two halves[2]; } u = {v};
    two pair = u.halves[0] + u.halves[1];
#else
    two pair = v;
#endif
    return pair[0] + pair[1];
}

/* For a loop whose count is a constant once it is inlined. Given a number, Clang unrolls too early. */
#if defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
