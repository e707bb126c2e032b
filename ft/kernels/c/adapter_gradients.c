/* The gradients of all the adapters of one joined product. */

#include "products.h"

typedef struct {
    long first_output, outputs, first_rank, rank, down_at, up_at;
    double scale;
} Slot;

void add_adapter_gradients(float *gradients, const Slot *slots, Matrix x, Matrix low, Matrix grad, Matrix grad_low,
                           long count, long tokens, long width) {
    for (const Slot *slot = slots; slot < slots + count; slot++) {
        View down = {gradients + slot->down_at, 1, width}, up = {gradients + slot->up_at, slot->rank, 1};
        multiply(flipped(x), part_of(grad_low, 0, slot->first_rank), matrix_of(down), width, slot->rank, tokens, 1, 1);
        Matrix own = flipped(part_of(grad, 0, slot->first_output));
        multiply(own, part_of(low, 0, slot->first_rank), matrix_of(up), slot->outputs, slot->rank, tokens, slot->scale, 1);
    }
}
