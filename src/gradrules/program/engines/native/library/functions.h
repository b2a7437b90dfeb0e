/* Elementary functions of a block, in place. */
#if defined(VECTOR_MATH) && defined(__GLIBC__) && defined(__x86_64__)
#define VECTOR __attribute__((const, simd("notinbranch")))
#else
#define VECTOR
#endif
#define OF_ONE(name) VECTOR double name(double); \
    SHARED void gradrules_##name(double *x, int64_t n) { \
        for (; n % LANES; n++) x[n] = x[0]; \
        _Pragma("omp simd") for (int64_t i = 0; i < n; i++) x[i] = name(x[i]); }
#define OF_TWO(name) VECTOR double name(double, double); \
    SHARED void gradrules_##name(double *x, double *y, int64_t n) { \
        for (; n % LANES; n++) x[n] = x[0], y[n] = y[0]; \
        _Pragma("omp simd") for (int64_t i = 0; i < n; i++) x[i] = name(x[i], y[i]); }
OF_ONE(exp) OF_ONE(log) OF_ONE(sin) OF_ONE(cos) OF_ONE(tan) OF_ONE(tanh) OF_ONE(sinh) OF_ONE(cosh) OF_ONE(expm1) OF_ONE(log1p) OF_ONE(exp2) OF_ONE(log2) OF_ONE(log10) OF_ONE(asin) OF_ONE(acos) OF_ONE(atan) OF_ONE(asinh) OF_ONE(acosh) OF_ONE(atanh) OF_ONE(cbrt)
OF_TWO(pow) OF_TWO(atan2) OF_TWO(hypot)
