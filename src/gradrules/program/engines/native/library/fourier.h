/* Fourier transforms of split real and imaginary parts, with one line of the array in each lane.
 *
 * The lines are copied into `work`, transformed there by decimation in frequency, and copied out
 * in order. The length has no prime factor above 5.
 */
typedef struct { vector re, im; } complexes;
typedef int (*inner_loop)(void *, void **, intptr_t *, intptr_t *, void *);

#if defined(__clang__)
#define MERGED(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define MERGED(a, b, ...) __builtin_shuffle(a, b, (integers){__VA_ARGS__})
#endif
#if LANES == 8
#define FIRST_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define SECOND_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#elif LANES == 4
#define FIRST_HALVES 0, 4, 1, 5
#define SECOND_HALVES 2, 6, 3, 7
#else
#define FIRST_HALVES 0, 2
#define SECOND_HALVES 1, 3
#endif
#define UNROLLED_FOR(i, n) _Pragma("GCC unroll 8") for (int i = 0; i < (n); i++)

INLINE void transpose_lanes(vector *v) {
    UNROLLED_FOR(round, LANES == 8 ? 3 : LANES / 2) {
        vector w[LANES];
        UNROLLED_FOR(i, LANES / 2) {
            w[2 * i] = MERGED(v[i], v[i + LANES / 2], FIRST_HALVES);
            w[2 * i + 1] = MERGED(v[i], v[i + LANES / 2], SECOND_HALVES);
        }
        UNROLLED_FOR(i, LANES) v[i] = w[i];
    }
}

INLINE complexes cadd(complexes a, complexes b) { return (complexes){a.re + b.re, a.im + b.im}; }
INLINE complexes csub(complexes a, complexes b) { return (complexes){a.re - b.re, a.im - b.im}; }
INLINE complexes cscale(complexes a, double c) { return (complexes){a.re * c, a.im * c}; }
INLINE complexes over_i(complexes a) { return (complexes){a.im, -a.re}; }

INLINE void four_points(complexes *x) {
    complexes a = cadd(x[0], x[2]), b = csub(x[0], x[2]);
    complexes c = cadd(x[1], x[3]), d = over_i(csub(x[1], x[3]));
    x[0] = cadd(a, c), x[2] = csub(a, c);
    x[1] = cadd(b, d), x[3] = csub(b, d);
}

/* The transform of 2, 3, 4, 5 or 8 points, in place. */
INLINE void butterfly(complexes *x, int radix) {
    complexes first = x[0];
    if (radix == 2) {
        x[0] = cadd(first, x[1]), x[1] = csub(first, x[1]);
    } else if (radix == 3) {
        complexes sum = cadd(x[1], x[2]), even = csub(first, cscale(sum, 0.5));
        complexes odd = over_i(cscale(csub(x[1], x[2]), 0.86602540378443864676));
        x[0] = cadd(first, sum), x[1] = cadd(even, odd), x[2] = csub(even, odd);
    } else if (radix == 4) {
        four_points(x);
    } else if (radix == 8) {
        complexes even[4], odd[4];
        UNROLLED_FOR(q, 4) even[q] = cadd(x[q], x[q + 4]);
        UNROLLED_FOR(q, 4) odd[q] = csub(x[q], x[q + 4]);
        odd[1] = cscale(cadd(odd[1], over_i(odd[1])), 0.70710678118654752440);
        odd[2] = over_i(odd[2]);
        odd[3] = cscale(csub(over_i(odd[3]), odd[3]), 0.70710678118654752440);
        four_points(even), four_points(odd);
        UNROLLED_FOR(q, 4) x[2 * q] = even[q], x[2 * q + 1] = odd[q];
    } else {
        const double cos1 = 0.30901699437494742410, cos2 = -0.80901699437494742410;
        const double sin1 = 0.95105651629515357212, sin2 = 0.58778525229247312917;
        complexes a = cadd(x[1], x[4]), b = cadd(x[2], x[3]);
        complexes c = over_i(csub(x[1], x[4])), d = over_i(csub(x[2], x[3]));
        complexes even1 = cadd(first, cadd(cscale(a, cos1), cscale(b, cos2)));
        complexes even2 = cadd(first, cadd(cscale(a, cos2), cscale(b, cos1)));
        complexes odd1 = cadd(cscale(c, sin1), cscale(d, sin2));
        complexes odd2 = csub(cscale(c, sin2), cscale(d, sin1));
        x[0] = cadd(first, cadd(a, b));
        x[1] = cadd(even1, odd1), x[4] = csub(even1, odd1);
        x[2] = cadd(even2, odd2), x[3] = csub(even2, odd2);
    }
}

/* Splits each of `blocks` transforms into `radix` shorter ones. */
INLINE void fourier_pass(complexes *work, int64_t n, int64_t blocks, const double *roots,
                         int radix) {
    int64_t length = n / blocks, gap = length / radix;
    for (complexes *block = work; block < work + n; block += length)
        for (int64_t j = 0; j < gap; j++) {
            complexes x[8];
            UNROLLED_FOR(q, radix) x[q] = block[j + q * gap];
            butterfly(x, radix);
            if (j) UNROLLED_FOR(q, radix - 1) {
                const double *root = roots + 2 * (q + 1) * j * blocks;
                vector c = everywhere(root[0]), s = everywhere(root[1]);
                complexes y = x[q + 1];
                x[q + 1] = (complexes){fused(y.re, c, -(y.im * s)), fused(y.re, s, y.im * c)};
            }
            UNROLLED_FOR(q, radix) block[j + q * gap] = x[q];
        }
}

/* Lines of an array of shape (lines / inner, n, inner). Spare lanes repeat the last line. */
typedef struct { int64_t n, inner, start[LANES]; int adjacent, are_rows; } line_group;

/* Fills every second vector of `to`, and returns the sums of the squares. */
SHARED double read_lines(const line_group *group, const double *from, vector *to) {
    int64_t n = group->n, inner = group->inner, k = 0;
    const double *first = from + group->start[0];
    vector squares[LANES] = {{0}}, v[LANES];
    for (; (group->adjacent || group->are_rows) && k + LANES <= n; k += LANES) {
        if (group->adjacent) {
            UNROLLED_FOR(i, LANES) v[i] = *(const vector *)(first + (k + i) * inner);
        } else {
            UNROLLED_FOR(i, LANES) v[i] = *(const vector *)(first + i * n + k);
            transpose_lanes(v);
        }
        UNROLLED_FOR(i, LANES) to[2 * (k + i)] = v[i], squares[i] = fused(v[i], v[i], squares[i]);
    }
    for (; k < n; k++) {
        vector one = {0};
        UNROLLED_FOR(i, LANES) one[i] = from[group->start[i] + k * inner];
        to[2 * k] = one, squares[0] += one * one;
    }
    UNROLLED_FOR(i, LANES - 1) squares[0] += squares[i + 1];
    return sum_of_lanes(squares[0]);
}

SHARED void write_lines(const line_group *group, const vector *from, const int64_t *order,
                        double scale, double *to) {
    int64_t n = group->n, inner = group->inner, k = 0;
    double *first = to + group->start[0];
    for (; (group->adjacent || group->are_rows) && k + LANES <= n; k += LANES) {
        vector v[LANES];
        UNROLLED_FOR(i, LANES) v[i] = from[2 * order[k + i]] * scale;
        if (group->adjacent) {
            UNROLLED_FOR(i, LANES) *(vector *)(first + (k + i) * inner) = v[i];
        } else {
            transpose_lanes(v);
            UNROLLED_FOR(i, LANES) *(vector *)(first + i * n + k) = v[i];
        }
    }
    for (; k < n; k++) {
        vector one = from[2 * order[k]] * scale;
        UNROLLED_FOR(i, LANES) to[group->start[i] + k * inner] = one[i];
    }
}

/* `parts` are the real and imaginary input, and then output, which may be the same. `plan` has the
 * place of each frequency in `work`, and then the radices. `work` has room for 4 * n vectors.
 *
 * Where NaN and infinity appear depends on the order of the sums. So lines that have them, or could
 * overflow, go to NumPy's inner loop: `numpy` is its address, its context and its data.
 */
SHARED int gradrules_fourier(double **parts, int64_t lines, int64_t n, int64_t inner, int inverse,
                             double scale, const int64_t *plan, const double *roots, double *work,
                             const int64_t *numpy) {
    /* With the parts swapped on the way in and out, the transform is its inverse. */
    vector *halves[] = {(vector *)work + inverse, (vector *)work + !inverse};
    for (int64_t line = 0; line < lines; line += LANES) {
        line_group group = {n, inner, {0}, line % inner + LANES <= inner, 0};
        group.are_rows = inner == 1 && line + LANES <= lines;
        for (int i = 0; i < LANES; i++) {
            int64_t each = line + i < lines ? line + i : lines - 1;
            group.start[i] = each / inner * n * inner + each % inner;
        }
        double size = read_lines(&group, parts[0], halves[0]);
        if (size + read_lines(&group, parts[1], halves[1]) < INFINITY) {
            const int64_t *radix = plan + n;
            for (int64_t blocks = 1; blocks < n; blocks *= *radix++)
                switch (*radix) {
                case 2: fourier_pass((complexes *)work, n, blocks, roots, 2); break;
                case 3: fourier_pass((complexes *)work, n, blocks, roots, 3); break;
                case 4: fourier_pass((complexes *)work, n, blocks, roots, 4); break;
                case 8: fourier_pass((complexes *)work, n, blocks, roots, 8); break;
                default: fourier_pass((complexes *)work, n, blocks, roots, 5);
                }
            for (int h = 0; h < 2; h++) write_lines(&group, halves[h], plan, scale, parts[2 + h]);
            continue;
        }
        double *result = work + 2 * n * LANES;
        void *arrays[] = {work, &scale, result};
        intptr_t sizes[] = {LANES, n, n}, strides[] = {16 * n, 0, 16 * n, 16, 16};
        for (int64_t k = 0; k < 2 * n * LANES; k++)
            work[k] = parts[k % 2][group.start[k / 2 / n] + k / 2 % n * inner];
        if (((inner_loop)numpy[0])((void *)numpy[1], arrays, sizes, strides, (void *)numpy[2]))
            return 1;
        for (int64_t k = 0; k < 2 * n * LANES; k++)
            parts[2 + k % 2][group.start[k / 2 / n] + k / 2 % n * inner] = result[k];
    }
    return 0;
}
#undef MERGED
#undef UNROLLED_FOR
