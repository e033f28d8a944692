/* SiLU, eight elements at a time, as a vectorized loop would do it. */

#include <math.h>
#include <stddef.h>

static float silu(float x) { return x / (1.0f + expf(-x)); }

static void silu8(const float *x, float *y) {
    for (int lane = 0; lane < 8; lane++) y[lane] = silu(x[lane]);
}

/* The last group runs past the end. Every element of y is right all the same. */
void buggy(const float *x, float *y, size_t n) {
    for (size_t i = 0; i < n; i += 8) silu8(x + i, y + i);
}

void fixed(const float *x, float *y, size_t n) {
    size_t i = 0;
    for (; i + 8 <= n; i += 8) silu8(x + i, y + i);
    for (; i < n; i++) y[i] = silu(x[i]);
}
