/* Scalar functions built from IEEE operations alone. The C library's differ between versions and processors. */
#pragma once

#include <math.h>

/* For positive, finite x. */
static inline double logarithm(double x) {
    int exponent;
    double fraction = frexp(x, &exponent);
    if (fraction < M_SQRT1_2) fraction *= 2, exponent--;
    double ratio = (fraction - 1) / (fraction + 1), series = 0;
    for (int odd = 21; odd > 0; odd -= 2) series = series * (ratio * ratio) + 1.0 / odd;
    return 2 * ratio * series + exponent * M_LN2;
}

/* For 0 <= x < 2^31. */
static inline void cosine_sine(double x, double *cosine, double *sine) {
    const double quarter_high = 0x1.921fbp0, quarter_low = 0x1.5110b4611a626p-22; /* their sum is pi / 2 */
    long long quarters = (long long)(x * M_2_PI + 0.5);
    double rest = x - (double)quarters * quarter_high - (double)quarters * quarter_low, even = 1, odd = 1;
    for (int n = 14; n > 0; n -= 2) {
        even = 1 - even * (rest * rest) * (1.0 / (n * (n - 1)));
        odd = 1 - odd * (rest * rest) * (1.0 / (n * (n + 1)));
    }
    const double cycle[] = {even, -odd * rest, -even, odd * rest};
    *cosine = cycle[quarters % 4];
    *sine = cycle[(quarters + 3) % 4];
}
