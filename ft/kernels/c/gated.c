/* SwiGLU, GeGLU and a plain gate. Each activation is (bare + (1 - bare) * x) * sigmoid(linear * x + cubic * x^3). */

#include "typed.h"

typedef struct {
    Typed gate, up, out, grad, grad_gate, grad_up;
    long width;
    float linear, cubic, bare;
} Gated;

INLINE float sigmoid(float x, float linear, float cubic) {
    return 1 / (1 + exponential(-x * (linear + cubic * x * x)));
}

static void gate_row(const void *job, long row) {
    const Gated g = *(const Gated *)job;
    float buffers[2][g.width], *out = writing(g.out, row, 0, buffers[0]);
    const float *gate = reading(g.gate, row, 0, g.width, buffers[0]), *up = reading(g.up, row, 0, g.width, buffers[1]);
#pragma omp simd
    for (long at = 0; at < g.width; at++)
        out[at] = (g.bare + (1 - g.bare) * gate[at]) * sigmoid(gate[at], g.linear, g.cubic) * up[at];
    write_back(g.out, row, 0, g.width, out);
}

static void differentiate_gated_row(const void *job, long row) {
    const Gated g = *(const Gated *)job;
    float buffers[3][g.width];
    const float *gate = reading(g.gate, row, 0, g.width, buffers[0]), *up = reading(g.up, row, 0, g.width, buffers[1]);
    const float *grad = reading(g.grad, row, 0, g.width, buffers[2]);
    float *grad_gate = writing(g.grad_gate, row, 0, buffers[0]), *grad_up = writing(g.grad_up, row, 0, buffers[1]);
    float *out = g.out.at ? writing(g.out, row, 0, buffers[2]) : buffers[2];
#pragma omp simd
    for (long at = 0; at < g.width; at++) {
        float x = gate[at], other = up[at], incoming = grad[at];
        float share = sigmoid(x, g.linear, g.cubic), factor = g.bare + (1 - g.bare) * x;
        float slope = share * (1 - g.bare + factor * (1 - share) * (g.linear + 3 * g.cubic * x * x));
        grad_gate[at] = incoming * other * slope;
        grad_up[at] = incoming * factor * share;
        out[at] = factor * share * other;
    }
    write_back(g.grad_gate, row, 0, g.width, grad_gate);
    write_back(g.grad_up, row, 0, g.width, grad_up);
    if (g.out.at) write_back(g.out, row, 0, g.width, out);
}

void gated_forward(Typed gate, Typed up, Typed out, long rows, long width, double linear, double cubic, double bare) {
    Gated g = {gate, up, out, {0}, {0}, {0}, width, linear, cubic, bare};
    for_each_row(gate_row, &g, rows, width);
}

void gated_backward(Typed gate, Typed up, Typed grad, Typed grad_gate, Typed grad_up, Typed out, long rows, long width,
                    double linear, double cubic, double bare) {
    Gated g = {gate, up, out, grad, grad_gate, grad_up, width, linear, cubic, bare};
    for_each_row(differentiate_gated_row, &g, rows, width);
}
