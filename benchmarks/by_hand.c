/* Two gradients as a careful person would write them, to show what the machine can do. */
#include <math.h>

double rosenbrock(const double *restrict x, double *restrict g, long n) {
    double r = x[1] - x[0] * x[0], total = 100 * r * r + (1 - x[0]) * (1 - x[0]);
    g[0] = -400 * r * x[0] - 2 * (1 - x[0]);
    for (long i = 1; i < n - 1; i++) {
        double before = x[i] - x[i - 1] * x[i - 1], after = x[i + 1] - x[i] * x[i];
        total += 100 * after * after + (1 - x[i]) * (1 - x[i]);
        g[i] = 200 * before - 400 * after * x[i] - 2 * (1 - x[i]);
    }
    g[n - 1] = 200 * (x[n - 1] - x[n - 2] * x[n - 2]);
    return total;
}

double logsumexp(const double *restrict x, double *restrict g, long n) {
    double top = x[0], total = 0;
    for (long i = 0; i < n; i++) top = x[i] > top ? x[i] : top;
    for (long i = 0; i < n; i++) total += g[i] = exp(x[i] - top);
    for (long i = 0; i < n; i++) g[i] /= total;
    return top + log(total);
}
