/* A few rows times a weight, as in sampling. Both are read along their depth and in place, so the work follows the
   number of rows. */

#include "products.h"

#define OUTPUTS 4
#define FEW (LANES == 16 ? 4 : 2) /* so that the sums stay in registers */
#define TASK_BYTES 65536

typedef struct {
    Typed x, weight, out;
    long rows, outputs, depth_bytes, task_outputs;
    float scale;
    int adds;
} FewRows;

INLINE Vector add_products(Vector sums, Bits left, Bits right, int is_narrow) {
    if (!is_narrow) return sums + (Vector)left * (Vector)right;
#if HAS_PAIRS
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
    return sums;
#else
    return sums + (Vector)(left << 16) * (Vector)(right << 16) + (Vector)(left & ~0xFFFFu) * (Vector)(right & ~0xFFFFu);
#endif
}

/* The first `bytes` of a vector, and zeros. */
INLINE Bits load_part(const char *at, long bytes) {
    Bits part = {0};
#if defined(__AVX512BW__) && LANES == 16
    __asm__("vmovdqu8 %1, %0%{%2%}%{z%}" : "=v"(part) : "m"(*(const Bits *)at), "Yk"((1ul << bytes) - 1));
#else
    memcpy(&part, at, bytes);
#endif
    return part;
}

INLINE void few_rows_tile(const FewRows *p, long row, int rows, long output, int is_narrow) {
    const char *weight[OUTPUTS], *x = place(p->x, row, 0);
    const long stride = p->x.row_bytes, ahead = OUTPUTS * p->weight.row_bytes + 2048, step = sizeof(Bits);
    Vector sums[FEW][OUTPUTS];
    UNROLLED(own, OUTPUTS) {
        weight[own] = place(p->weight, MIN(output + own, p->outputs - 1), 0);
        UNROLLED(each, rows) sums[each][own] = (Vector){0};
    }
    long at = 0;
    for (; at + step <= p->depth_bytes; at += step) {
        Bits left[FEW];
        UNROLLED(each, rows) left[each] = *(const Bits *)(x + each * stride + at);
        /* The next rows of the weight are fetched in the order of memory. Tiles that share these take turns at it. */
        UNROLLED(own, OUTPUTS)
            if (p->rows < OUTPUTS * FEW ? !row : own == row / FEW) __builtin_prefetch(weight[0] + ahead + OUTPUTS * at + own * step);
        UNROLLED(own, OUTPUTS) {
            Bits right = *(const Bits *)(weight[own] + at);
            UNROLLED(each, rows) sums[each][own] = add_products(sums[each][own], left[each], right, is_narrow);
        }
    }
    if (at < p->depth_bytes)
        UNROLLED(each, rows) {
            Bits left = load_part(x + each * stride + at, p->depth_bytes - at);
            UNROLLED(own, OUTPUTS) {
                Bits right = load_part(weight[own] + at, p->depth_bytes - at);
                sums[each][own] = add_products(sums[each][own], left, right, is_narrow);
            }
        }
    UNROLLED(each, rows) {
        Quarter totals = p->scale * add_across(sums[each][0], sums[each][1], sums[each][2], sums[each][3]);
        uint16_t *narrow = (uint16_t *)place(p->out, row + each, output);
        float *wide = (float *)narrow;
        if (output + OUTPUTS <= p->outputs && is_narrow)
#pragma omp simd
            for (int own = 0; own < OUTPUTS; own++) narrow[own] = rounded(totals[own] + (p->adds ? widened(narrow[own]) : 0));
        else if (output + OUTPUTS <= p->outputs && p->adds)
            *(Quarter *)wide += totals;
        else if (output + OUTPUTS <= p->outputs)
            *(Quarter *)wide = totals;
        else
            for (int own = 0; own < p->outputs - output; own++)
                if (is_narrow)
                    narrow[own] = rounded(totals[own] + (p->adds ? widened(narrow[own]) : 0));
                else
                    wide[own] = totals[own] + (p->adds ? wide[own] : 0);
    }
}

INLINE void few_rows_outputs(const FewRows *p, long first, int is_narrow) {
    for (long output = first; output < MIN(first + p->task_outputs, p->outputs); output += OUTPUTS) {
        long row = 0;
        for (; row + FEW <= p->rows; row += FEW) few_rows_tile(p, row, FEW, output, is_narrow);
        for (; row < p->rows; row++) few_rows_tile(p, row, 1, output, is_narrow);
    }
}

static void few_rows_task(const void *job, long index) {
    const FewRows p = *(const FewRows *)job;
    if (p.x.is_narrow)
        few_rows_outputs(&p, index * p.task_outputs, 1);
    else
        few_rows_outputs(&p, index * p.task_outputs, 0);
}

static void multiply_few_rows(Typed x, Typed weight, Typed out, long rows, long outputs, long depth, float scale, int adds) {
    long depth_bytes = depth * (x.is_narrow ? 2 : 4), threads = omp_get_max_threads();
    long tasks = MIN(PARTS(outputs * MAX(depth_bytes, 256) * rows, TASK_BYTES), rows < FEW ? threads : 4 * threads);
    long task_outputs = PARTS(PARTS(outputs, tasks), OUTPUTS) * OUTPUTS;
    FewRows p = {x, weight, out, rows, outputs, depth_bytes, task_outputs, scale, adds};
    in_parallel(few_rows_task, &p, PARTS(outputs, task_outputs));
}
