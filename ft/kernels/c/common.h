/* What the kernels share: views, threads and the exponential. All arithmetic is float32. */

#pragma once

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define NOT_INLINE static __attribute__((noinline))
#define ALIGNED __attribute__((aligned(64)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define PARTS(size, part) (((size) + (part) - 1) / (part))

/* A matrix in someone else's memory, with its strides in floats. */
typedef struct {
    float *at;
    long row, column;
} View;

INLINE View from(View view, long row, long column) {
    return (View){view.at + row * view.row + column * view.column, view.row, view.column};
}

INLINE View transposed(View view) { return (View){view.at, view.column, view.row}; }

/* These come from the OpenMP library that torch has loaded. A second pool of threads would fight torch's for cores. */
void GOMP_parallel(void (*work)(void *), void *argument, unsigned threads, unsigned flags);
int omp_get_max_threads(void);

typedef void Task(const void *job, long index);

typedef struct {
    Task *task;
    const void *job;
    long count, next;
} Queue;

static void work_through(void *argument) {
    Queue *queue = argument;
    for (long index; (index = __atomic_fetch_add(&queue->next, 1, __ATOMIC_RELAXED)) < queue->count;)
        queue->task(queue->job, index);
}

/* Tasks never write to the same place, so the result does not depend on which thread takes which. */
static inline void in_parallel(Task *task, const void *job, long count) {
    Queue queue = {task, job, count, 0};
    if (count > 1)
        GOMP_parallel(work_through, &queue, 0, 0);
    else
        work_through(&queue);
}

typedef struct {
    Task *task;
    const void *job;
    long rows, rows_per_task;
} Rows;

static void some_rows(const void *job, long index) {
    const Rows *all = job;
    for (long row = index * all->rows_per_task; row < MIN((index + 1) * all->rows_per_task, all->rows); row++)
        all->task(all->job, row);
}

/* A thread takes as many at a time as are worth waking it for. */
static inline void for_each_row(Task *task, const void *job, long rows, long width) {
    Rows all = {task, job, rows, PARTS(32768, width)};
    in_parallel(some_rows, &all, PARTS(rows, all.rows_per_task));
}

/* Where part `index` of `parts` nearly equal ones begins, at a multiple of `unit`. */
INLINE long boundary(long size, long unit, long index, long parts) {
    return MIN(size, PARTS(size, unit) * index / parts * unit);
}

INLINE float dot(const float *x, const float *y, long count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (long at = 0; at < count; at++) sum += x[at] * y[at];
    return sum;
}

/* Plain arithmetic, so that loops over it are vectorized. Tiny results become 0, as denormals would be slow. */
INLINE float exponential(float x) {
    const float rounder = 12582912.0f; /* 1.5 * 2^23: adding it leaves a whole number in the low bits */
    float bounded = x > 88.0f ? 88.0f : x;
    float shifted = bounded * 1.44269504f + rounder, power = shifted - rounder;
    float r = bounded - power * 0.693145752f - power * 1.42860677e-6f, square = r * r; /* ln 2, in two parts */
    /* Taylor's series, in pairs of terms that need not wait for each other. */
    float high = (1.0f / 24 + r * (1.0f / 120)) + square * (1.0f / 720 + r * (1.0f / 5040));
    float series = 1.0f + (r + square * ((0.5f + r * (1.0f / 6)) + square * high));
    uint32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    bits = (bits + 127) << 23;
    memcpy(&power, &bits, sizeof bits);
    return x < -70.0f ? 0.0f : series * power;
}
