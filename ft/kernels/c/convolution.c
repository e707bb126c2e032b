/* The short convolution. A task writes one token's row, and gathers whatever that needs. */

#include "typed.h"

typedef struct {
    Typed x, grad, out;
    View weight;
    const float *bias;
    const int *sources, *readers, *starts;
    long channels, taps, silu;
} Convolution;

INLINE void add_product(float *total, const float *x, const float *weight, long count) {
#pragma omp simd
    for (long at = 0; at < count; at++) total[at] += x[at] * weight[at];
}

static void convolve_row(const void *job, long row) {
    const Convolution c = *(const Convolution *)job;
    float buffers[2][c.channels], *out = writing(c.out, row, 0, buffers[0]);
    memcpy(out, c.bias, c.channels * sizeof *out);
    for (long tap = 0; tap < c.taps; tap++) {
        long source = c.sources[row * c.taps + tap];
        if (source < 0) continue;
        add_product(out, reading(c.x, source, 0, c.channels, buffers[1]), from(c.weight, tap, 0).at, c.channels);
    }
    if (c.grad.at) {
        const float *grad = reading(c.grad, row, 0, c.channels, buffers[1]);
#pragma omp simd
        for (long at = 0; at < c.channels; at++) {
            float share = 1 / (1 + exponential(-out[at]));
            out[at] = grad[at] * share * (1 + out[at] * (1 - share));
        }
    } else if (c.silu) {
#pragma omp simd
        for (long at = 0; at < c.channels; at++) out[at] /= 1 + exponential(-out[at]);
    }
    write_back(c.out, row, 0, c.channels, out);
}

static void convolve_row_back(const void *job, long row) {
    const Convolution c = *(const Convolution *)job;
    float buffers[2][c.channels], *out = writing(c.out, row, 0, buffers[0]);
    memset(out, 0, c.channels * sizeof *out);
    for (long at = c.starts[row]; at < c.starts[row + 1]; at++) {
        long reader = c.readers[at] / c.taps, tap = c.readers[at] % c.taps;
        add_product(out, reading(c.grad, reader, 0, c.channels, buffers[1]), from(c.weight, tap, 0).at, c.channels);
    }
    write_back(c.out, row, 0, c.channels, out);
}

/* With `grad`, it writes the gradient of the sum before the SiLU. */
void convolve(Typed x, Typed grad, Typed out, View weight, const float *bias, const int *sources, long rows, long channels,
              long taps, long silu) {
    Convolution c = {x, grad, out, weight, bias, sources, .channels = channels, .taps = taps, .silu = silu};
    for_each_row(convolve_row, &c, rows, channels);
}

void convolve_back(Typed grad, Typed out, View weight, const int *readers, const int *starts, long rows, long channels,
                   long taps) {
    Convolution c = {.grad = grad, out, weight, .readers = readers, starts, channels, taps};
    for_each_row(convolve_row_back, &c, rows, channels);
}
