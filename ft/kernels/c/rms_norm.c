/* RMSNorm, with the residual sum before it. */

#include "typed.h"

typedef struct {
    Typed x, update, out, total, weight;
    float *inverse_rms;
    long width;
    float eps, offset;
} ForwardNorm;

/* `normed` gets the norm once more. */
typedef struct {
    Typed x, grad_total, grad_x, normed, grad, weight;
    float *inverse_rms;
    long width;
    float offset;
} BackwardNorm;

static void norm_row(const void *job, long row) {
    const ForwardNorm n = *(const ForwardNorm *)job;
    float buffers[3][n.width], *x = reading(n.x, row, 0, n.width, buffers[0]), *out = writing(n.out, row, 0, buffers[1]);
    if (n.update.at) {
        float *total = writing(n.total, row, 0, buffers[2]), *update = reading(n.update, row, 0, n.width, buffers[1]);
#pragma omp simd
        for (long at = 0; at < n.width; at++) total[at] = x[at] + update[at];
        write_back(n.total, row, 0, n.width, total);
        x = reading(n.total, row, 0, n.width, buffers[0]);
    }
    const float *weight = reading(n.weight, 0, 0, n.width, buffers[2]);
    float inverse = n.inverse_rms[row] = 1 / __builtin_sqrtf(dot(x, x, n.width) / n.width + n.eps);
#pragma omp simd
    for (long at = 0; at < n.width; at++) out[at] = x[at] * inverse * (weight[at] + n.offset);
    write_back(n.out, row, 0, n.width, out);
}

static void differentiate_norm_row(const void *job, long row) {
    const BackwardNorm n = *(const BackwardNorm *)job;
    float buffers[4][n.width], *out = writing(n.grad_x, row, 0, buffers[0]);
    const float *x = reading(n.x, row, 0, n.width, buffers[1]), *grad = reading(n.grad, row, 0, n.width, buffers[2]);
    const float *weight = reading(n.weight, 0, 0, n.width, buffers[3]), inverse = n.inverse_rms[row];
#pragma omp simd
    for (long at = 0; at < n.width; at++) out[at] = grad[at] * (weight[at] + n.offset);
    float along = dot(out, x, n.width) * inverse * inverse / n.width;
#pragma omp simd
    for (long at = 0; at < n.width; at++) out[at] = (out[at] - x[at] * along) * inverse;
    if (n.grad_total.at) {
        const float *grad_total = reading(n.grad_total, row, 0, n.width, buffers[2]);
#pragma omp simd
        for (long at = 0; at < n.width; at++) out[at] += grad_total[at];
    }
    write_back(n.grad_x, row, 0, n.width, out);
    if (n.normed.at) {
        float *normed = writing(n.normed, row, 0, buffers[0]);
#pragma omp simd
        for (long at = 0; at < n.width; at++) normed[at] = x[at] * inverse * (weight[at] + n.offset);
        write_back(n.normed, row, 0, n.width, normed);
    }
}

void rms_norm_forward(Typed x, Typed update, Typed normed, Typed total, Typed weight, float *inverse_rms, long rows,
                      long width, double eps, double offset) {
    ForwardNorm n = {x, update, normed, total, weight, inverse_rms, width, eps, offset};
    for_each_row(norm_row, &n, rows, width);
}

void rms_norm_backward(Typed x, Typed grad_total, Typed grad_x, Typed normed, Typed grad, Typed weight,
                       float *inverse_rms, long rows, long width, double offset) {
    BackwardNorm n = {x, grad_total, grad_x, normed, grad, weight, inverse_rms, width, offset};
    for_each_row(differentiate_norm_row, &n, rows, width);
}
