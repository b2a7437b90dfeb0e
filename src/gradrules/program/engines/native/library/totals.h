/* The total of a block. Several running vectors hide the latency of adding to one. */

INLINE double gradrules_sum_of_double(const double *x, int64_t n) {
    const vector *v = (const vector *)x, zero = {0};
    vector a = zero, b = zero, c = zero, d = zero;
    for (; n >= 4 * LANES; n -= 4 * LANES, v += 4) a += v[0], b += v[1], c += v[2], d += v[3];
    for (; n >= LANES; n -= LANES) a += *v++;
    /* The rest has just been stored piece by piece, which a load of a vector would wait for. */
    double total = sum_of_lanes((a + b) + (c + d));
    for (int64_t i = 0; i < n; i++) total += ((const double *)v)[i];
    return total;
}

/* The largest of sign * x, times sign. NaN wins, but is gathered apart to keep the chain short. */
INLINE double extreme(const double *x, int64_t n, double sign) {
    const vector *v = (const vector *)x, least = everywhere(-INFINITY);
    vector a = least, b = least;
    integers has_nan = {0};
    for (; n > 0; n -= 2 * LANES, v += 2) {
        vector p = sign * v[0], q = sign * v[n > LANES];
        if (n < 2 * LANES) {
            p = choose(first_lanes(n), p, least);
            q = choose(first_lanes(n - LANES), q, least);
        }
        has_nan |= (p != p) | (q != q);
        a = choose(p > a, p, a), b = choose(q > b, q, b);
    }
    a = choose(b > a, b, a);
    double best = a[0];
    for (int i = 1; i < LANES; i++) best = a[i] > best ? a[i] : best;
    return sum_of_lanes((vector)has_nan) != 0 ? NAN : sign * best;
}

SHARED double gradrules_max_of_double(const double *x, int64_t n) { return extreme(x, n, 1); }
SHARED double gradrules_min_of_double(const double *x, int64_t n) { return extreme(x, n, -1); }

#define TOTAL_OF_INTEGERS(name, start, op)                                    \
    INLINE int64_t gradrules_##name##_of_int64_t(const int64_t *x, int64_t n) { \
        integers lanes = (integers){0} + start;                               \
        int64_t total = start, i = 0;                                         \
        for (; i + LANES <= n; i += LANES) lanes op *(const integers *)(x + i); \
        for (; i < n; i++) total op x[i];                                     \
        for (i = 0; i < LANES; i++) total op lanes[i];                        \
        return total;                                                         \
    }
TOTAL_OF_INTEGERS(sum, 0, +=)
TOTAL_OF_INTEGERS(any, 0, |=)
TOTAL_OF_INTEGERS(all, 1, &=)
