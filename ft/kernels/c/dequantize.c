/* Unpacks FP8, MXFP4 and NVFP4, as `Codes` describes them. */

#include "typed.h"

typedef struct {
    const uint8_t *packed;
    const float *table;
    const void *scales;
    const float *scale_table, *factors;
    Typed out;
    long columns, block, in_a_byte;
    float pairs[256][2]; /* the two values of each byte */
} Decoding;

static void decode_row(const void *job, long row) {
    const Decoding *d = job;
    const long count = d->columns / d->in_a_byte, block = d->block, blocks = d->columns / block;
    const uint8_t *bytes = d->packed + row * count;
    float buffer[d->columns], *out = writing(d->out, row, 0, buffer);
    if (d->in_a_byte == 2)
        for (long at = 0; at < count; at++) memcpy(out + 2 * at, d->pairs[bytes[at]], sizeof d->pairs[0]);
    else
        for (long at = 0; at < count; at++) out[at] = d->table[bytes[at]];
    for (long each = 0; each < blocks; each++) {
        long own = row * blocks + each;
        float scale = d->scale_table ? d->scale_table[((const uint8_t *)d->scales)[own]] * d->factors[row]
                                     : ((const float *)d->scales)[own];
#pragma omp simd
        for (long at = 0; at < block; at++) out[each * block + at] *= scale;
    }
    write_back(d->out, row, 0, d->columns, out);
}

void decode(const uint8_t *packed, const float *table, const void *scales, const float *scale_table,
            const float *factors, Typed out, long rows, long columns, long block, long in_a_byte) {
    Decoding d = {packed, table, scales, scale_table, factors, out, columns, block, in_a_byte, {{0}}};
    for (int byte = 0; byte < 256; byte++) {
        d.pairs[byte][0] = table[byte & 15];
        d.pairs[byte][1] = table[byte >> 4];
    }
    for_each_row(decode_row, &d, rows, columns);
}
