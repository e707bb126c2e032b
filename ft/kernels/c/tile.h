/* One tile of a matrix product, summed in registers. */

#pragma once

#include "panel.h"

/* The sums of ROWS rows fill 12 of AVX2's 16 registers, and those of MOST_ROWS 24 of AVX-512's 32. */
#define ROWS 6
#define MOST_ROWS (LANES == 16 ? 12 : ROWS)
#define SMALL_ROWS (LANES == 16 ? 8 : ROWS) /* which divides the size of a head */
#define WORDS_IN_LINE 16 /* of the cache */

/* Constant wherever a tile is multiplied, so that its loops unroll. */
typedef struct {
    int rows, vectors, pairs;
} Shape;

typedef struct {
    Vector rows[MOST_ROWS][2];
} Tile;

/* Written in C, an unrolled loop of these makes GCC spill the sums, and runs at half the speed. */
#define ADD_ONE(operation) \
    __asm__ volatile("vbroadcastss %2, %1; " operation " %1, %3, %0" : "+v"(sums[0]), "=&v"(spread) : "m"(*word), "v"(by[0]))
#define ADD_TWO(operation)                                                                 \
    __asm__ volatile("vbroadcastss %3, %2; " operation " %2, %4, %0; " operation " %2, %5, %1" \
                     : "+v"(sums[0]), "+v"(sums[1]), "=&v"(spread)                         \
                     : "m"(*word), "v"(by[0]), "v"(by[1]))

INLINE void add_multiple(Vector *sums, const float *word, const Vector *by, Shape shape) {
#if LANES == OWN_LANES
    Vector spread;
#if HAS_PAIRS
    if (shape.pairs && shape.vectors == 1) ADD_ONE("vdpbf16ps");
    if (shape.pairs && shape.vectors == 2) ADD_TWO("vdpbf16ps");
#endif
    if (!shape.pairs && shape.vectors == 1) ADD_ONE("vfmadd231ps");
    if (!shape.pairs && shape.vectors == 2) ADD_TWO("vfmadd231ps");
#else
    UNROLLED(at, shape.vectors) sums[at] += *word * by[at];
#endif
}

INLINE void add_step(Tile *tile, int slot, const float **left, long at, const float *right, Shape shape) {
    Vector by[2] = {*(const Vector *)right, *(const Vector *)(right + LANES)};
    UNROLLED(row, shape.rows) add_multiple(tile->rows[row] + slot, left[row] + at, by, shape);
}

/* Rows that are needed next. They are fetched bit by bit, since many fetches at once would hold the product up. */
typedef struct {
    Matrix matrix;
    long rows;
} Ahead;

/* The first `rows` of `a` times a panel, over `depth` words. With one vector, odd steps have sums of their own,
   because too few sums would wait for each other. */
INLINE void multiply_tile(Tile *tile, Shape shape, View a, long rows, View panel, long depth, Ahead ahead) {
    const float *left[MOST_ROWS], *right = panel.at;
    UNROLLED(row, shape.rows) {
        left[row] = a.at + MIN(row, rows - 1) * a.row;
        tile->rows[row][0] = tile->rows[row][1] = (Vector){0};
    }
    long step = 0;
    while (step + WORDS_IN_LINE <= depth) {
        for (long row = 0; row < ahead.rows; row++) __builtin_prefetch(part_of(ahead.matrix, row, step << shape.pairs).at, 0, 2);
#pragma GCC unroll 1
        for (int turn = 0; turn < WORDS_IN_LINE / 4; turn++)
            UNROLLED(own, 4) {
                add_step(tile, shape.vectors == 1 && own % 2, left, step++ * a.column, right, shape);
                right += panel.row;
            }
    }
#pragma GCC unroll 1
    for (; step < depth; step++, right += panel.row) add_step(tile, 0, left, step * a.column, right, shape);
    if (shape.vectors == 1) UNROLLED(row, shape.rows) tile->rows[row][0] += tile->rows[row][1];
}

INLINE void store_row_part(const float *sums, char *target, float scale, int adds, int is_narrow) {
    Vector values = scale * *(const Vector *)sums;
    if (adds) values += load_vector(target, is_narrow);
    store_vector(target, values, is_narrow);
}

/* `out` becomes `scale` times the sums, or gains that. */
NOT_INLINE void store_sums(float sums[][COLUMNS], const Matrix *out, long rows, long columns, float scale, int adds) {
    const Matrix m = *out;
    long column = 0;
    for (; m.column == 1 && column + LANES <= columns; column += LANES)
        if (m.is_narrow)
            for (long row = 0; row < rows; row++) store_row_part(sums[row] + column, m.at + 2 * (row * m.row + column), scale, adds, 1);
        else
            for (long row = 0; row < rows; row++) store_row_part(sums[row] + column, m.at + 4 * (row * m.row + column), scale, adds, 0);
    if (m.row == 1 && rows == ROWS && !m.is_narrow && !adds) /* as in sampling, so it is worth a loop without choices */
        for (; column < columns; column++) UNROLLED(row, ROWS) ((float *)m.at)[column * m.column + row] = scale * sums[row][column];
    for (; column < columns; column++)
        for (long row = 0; row < rows; row++)
            set_element(m, row, column, scale * sums[row][column] + (adds ? element(m, row, column) : 0));
}

INLINE void store_whole(Tile *tile, Shape shape, View out, int adds) {
    UNROLLED(row, shape.rows) UNROLLED(at, shape.vectors) {
        Vector *target = (Vector *)from(out, row, 0).at + at;
        if (adds) tile->rows[row][at] += *target;
        *target = tile->rows[row][at];
    }
}

INLINE void store_tile(Tile *tile, Shape shape, Matrix out, long rows, long columns, float scale, int adds) {
    float sums[MOST_ROWS][COLUMNS] ALIGNED;
    int fits = rows == shape.rows && columns == shape.vectors * LANES && out.column == 1 && !out.is_narrow && scale == 1;
    store_whole(tile, shape, fits ? (View){(float *)out.at, out.row, 1} : PANEL(sums), fits && adds);
    if (!fits) store_sums(sums, &out, rows, columns, scale, adds);
}

INLINE void multiply_small_rows(Shape shape, View a, View b, View out, long rows, long columns, long depth, int adds) {
    for (long column = 0; column < columns; column += COLUMNS) {
        Tile tile;
        multiply_tile(&tile, shape, a, rows, from(b, 0, column), depth, (Ahead){0});
        store_tile(&tile, shape, matrix_of(from(out, 0, column)), rows, MIN(COLUMNS, columns - column), 1, adds);
    }
}

/* For words that are in the cache already. The rows of `b` must be padded to whole tiles. */
NOT_INLINE void multiply_small(View a, View b, View out, long rows, long columns, long depth, int adds, int pairs) {
    for (long row = 0; row < rows; row += SMALL_ROWS) {
        long count = MIN(SMALL_ROWS, rows - row);
        if (HAS_PAIRS && pairs)
            multiply_small_rows((Shape){SMALL_ROWS, 2, 1}, from(a, row, 0), b, from(out, row, 0), count, columns, depth, adds);
        else
            multiply_small_rows((Shape){SMALL_ROWS, 2, 0}, from(a, row, 0), b, from(out, row, 0), count, columns, depth, adds);
    }
}
