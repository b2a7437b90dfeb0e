/* A product of matrices that fit in the cache, with any strides, on the calling thread alone.
 *
 * BLAS is better for large ones. But it cannot be given one tile of a band from each thread.
 */
enum { ROWS = 5, WIDE = LANES == 8 ? 4 : 2, DEEP = 128, DOTS = LANES == 8 ? 5 : 3 };

typedef struct {
    double *at;
    int64_t down, across;
} matrix;

INLINE matrix transposed(matrix x) { return (matrix){x.at, x.across, x.down}; }
INLINE matrix from(matrix x, int64_t i, int64_t j) {
    return (matrix){x.at + i * x.down + j * x.across, x.down, x.across};
}
INLINE int64_t fewer(int64_t a, int64_t b) { return a < b ? a : b; }

#define EACH(i, n) UNROLLED for (int i = 0; i < n; i++)

/* The n columns of c that fit in `wide` vectors, from rows of b that are so many whole vectors. */
INLINE void by_rows(int wide, int64_t m, int64_t n, int64_t k, matrix a, matrix b, matrix c, int add) {
    for (; m > 0; m -= ROWS, a.at += ROWS * a.down, c.at += ROWS * c.down) {
        vector sums[ROWS][WIDE];
        const double *rows[ROWS]; /* past the end, the last is done again */
        EACH(i, ROWS) {
            rows[i] = a.at + fewer(i, m - 1) * a.down;
            EACH(j, wide) sums[i][j] = (vector){0};
        }
        const double *right = b.at;
        for (int64_t l = 0, at = 0; l < k; l++, at += a.across, right += b.down)
            EACH(i, ROWS) {
                vector left = everywhere(rows[i][at]);
                EACH(j, wide) sums[i][j] = fused(left, ((const vector *)right)[j], sums[i][j]);
            }
        if (c.across == 1 && n == wide * LANES) {
            EACH(i, ROWS) if (i < m) EACH(j, wide) {
                vector *out = (vector *)(c.at + i * c.down) + j;
                if (add) *out += sums[i][j];
                else *out = sums[i][j];
            }
            continue;
        }
        BLOCK double found[ROWS][WIDE * LANES];
        EACH(i, ROWS) EACH(j, wide)((vector *)found[i])[j] = sums[i][j];
        for (int64_t i = 0; i < fewer(m, ROWS); i++)
            for (int64_t j = 0; j < n; j++) {
                double *out = from(c, i, j).at;
                *out = add ? *out + found[i][j] : found[i][j];
            }
    }
}

SHARED void product_by_rows(int64_t m, int64_t n, int64_t k, matrix a, matrix b, matrix c, int add) {
    BLOCK double panel[DEEP * WIDE * LANES];
    for (int64_t l = 0; l < k; l += DEEP, add = 1)
        for (int64_t j = 0, width; j < n; j += width) {
            int wide = n - j > (WIDE - 1) * LANES ? WIDE : n - j > LANES ? 2 : 1;
            int64_t depth = fewer(k - l, DEEP), room = wide * LANES;
            matrix part = from(b, l, j);
            width = fewer(n - j, room);
            /* Rows that are a multiple of 512 bytes apart would evict each other. */
            if (b.across != 1 || width < room || (m > 4 * ROWS && b.down % 64 == 0)) {
                for (int64_t i = 0; i < depth; i++) {
                    double *row = panel + i * room, *source = part.at + i * b.down;
                    if (b.across == 1 && width == WIDE * LANES)
                        EACH(v, WIDE)((vector *)row)[v] = ((vector *)source)[v];
                    else {
                        ((vector *)row)[wide - 1] = (vector){0};
                        for (int64_t x = 0; x < width; x++) row[x] = source[x * b.across];
                    }
                }
                part = (matrix){panel, room, 1};
            }
            if (wide == WIDE) by_rows(WIDE, m, width, depth, from(a, 0, l), part, from(c, 0, j), add);
            else if (wide == 2) by_rows(2, m, width, depth, from(a, 0, l), part, from(c, 0, j), add);
            else by_rows(1, m, width, depth, from(a, 0, l), part, from(c, 0, j), add);
        }
}

/* For when the rows of a and the columns of b are contiguous. */
SHARED void product_by_dots(int64_t m, int64_t n, int64_t k, matrix a, matrix b, matrix c, int add) {
    int64_t whole = k - k % LANES;
    for (int64_t top = 0; top < m; top += DOTS)
        for (int64_t left = 0; left < n; left += DOTS) {
            vector sums[DOTS][DOTS];
            const double *rows[DOTS], *columns[DOTS];
            EACH(i, DOTS) {
                rows[i] = a.at + fewer(top + i, m - 1) * a.down;
                columns[i] = b.at + fewer(left + i, n - 1) * b.across;
                EACH(j, DOTS) sums[i][j] = (vector){0};
            }
            for (int64_t l = 0; l < whole; l += LANES)
                EACH(i, DOTS) EACH(j, DOTS)
                    sums[i][j] = fused(*(const vector *)(rows[i] + l), *(const vector *)(columns[j] + l), sums[i][j]);
            vector found[DOTS][DOTS];
            EACH(i, DOTS) EACH(j, DOTS) found[i][j] = sums[i][j];
            for (int64_t i = 0; i < fewer(m - top, DOTS); i++)
                for (int64_t j = 0; j < fewer(n - left, DOTS); j++) {
                    double total = sum_of_lanes(found[i][j]), *out = from(c, top + i, left + j).at;
                    for (int64_t l = whole; l < k; l++)
                        total += from(a, top + i, l).at[0] * from(b, l, left + j).at[0];
                    *out = add ? *out + total : total;
                }
        }
}

/* For each element of c, about what it costs to run vectors along its rows. */
INLINE double price_by_rows(int64_t m, int64_t n, int64_t k, matrix b, matrix c) {
    double vectors = (n + LANES - 1) / LANES, rows = (m + ROWS - 1) / ROWS * ROWS;
    return k * vectors * rows / (2.0 * m * n) + (b.across == 1 ? 0 : (double)k / m) + (c.across != 1);
}

/* c = a b, or with `add` c += a b. The strides are constants, so the choice costs nothing. */
INLINE void gradrules_product(int64_t m, int64_t n, int64_t k, double *pa, int64_t am, int64_t ak,
                              double *pb, int64_t bk, int64_t bn, double *pc, int64_t cm, int64_t cn, int add) {
    matrix a = {pa, am, ak}, b = {pb, bk, bn}, c = {pc, cm, cn};
    double as_is = price_by_rows(m, n, k, b, c), turned = price_by_rows(n, m, k, transposed(a), transposed(c));
    double dots = 0.7 * k / LANES + 3 + k % LANES;
    if (ak == 1 && bk == 1 && dots < as_is && dots < turned) product_by_dots(m, n, k, a, b, c, add);
    else if (as_is <= turned) product_by_rows(m, n, k, a, b, c, add);
    else product_by_rows(n, m, k, transposed(b), transposed(a), transposed(c), add);
}
