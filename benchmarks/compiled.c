/* A solver that a user might wrap, and the gradient that they would otherwise write by hand. */
#include <math.h>

double kepler(double M, double e) {
    double E = M;
    for (int i = 0; i < 6; i++) E -= (E - e * sin(E) - M) / (1 - e * cos(E));
    return E;
}

double orbit(const double *M, double e, double *gradient, int n) {
    double total = 0;
    for (int i = 0; i < n; i++) {
        double E = kepler(M[i], e);
        total += cos(E);
        gradient[i] = -sin(E) / (1 - e * cos(E));
    }
    return total;
}
