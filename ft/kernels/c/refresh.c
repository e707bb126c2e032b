/* Copies trained weights from their flat buffer into the matrices that the products read. */

#include "typed.h"

typedef struct {
    Typed target;
    long start, rows, columns;
    double scale;
} Copy;

typedef struct {
    const Copy *copies;
    const float *values;
} Refresh;

static void make_copy(const void *job, long index) {
    const Refresh *all = job;
    const Copy copy = all->copies[index];
    const float scale = copy.scale, *values = all->values + copy.start;
    float buffer[copy.columns];
    for (long row = 0; row < copy.rows; row++, values += copy.columns) {
        float *scaled = writing(copy.target, row, 0, buffer);
#pragma omp simd
        for (long at = 0; at < copy.columns; at++) scaled[at] = scale * values[at];
        write_back(copy.target, row, 0, copy.columns, scaled);
    }
}

void refresh(const Copy *copies, const float *values, long count) {
    Refresh all = {copies, values};
    in_parallel(make_copy, &all, count);
}
