/* Panels: COLUMNS neighbouring columns of a matrix, copied so that a product reads them in the order of memory.
   A panel holds words of 32 bits. A word is a float32, or with `pairs` the bfloat16 of two neighbouring rows. */

#pragma once

#include "typed.h"

#define COLUMNS (2 * LANES)
#define PANEL(array) ((View){array[0], COLUMNS, 1})
#define EACH(lane) _Pragma("omp simd") for (int lane = 0; lane < COLUMNS; lane++)

INLINE long words_in(long depth, int pairs) { return (depth + pairs) >> pairs; }

/* Copies word by word, for edges and unusual strides. What lies past the matrix becomes zero. */
NOT_INLINE void copy_words(View to, Matrix source, long depth, long columns, long padded_columns, int pairs) {
    for (long step = 0; step < words_in(depth, pairs); step++)
        for (long column = 0; column < padded_columns; column++) {
            float values[2] = {0};
            uint32_t bits[2];
            for (int half = 0; half <= pairs && column < columns && (step << pairs) + half < depth; half++)
                values[half] = element(source, (step << pairs) + half, column);
            memcpy(bits, values, sizeof bits);
            bits[0] = pairs ? bits[0] >> 16 | bits[1] : bits[0];
            memcpy(from(to, step, column).at, bits, sizeof bits[0]);
        }
}

/* The words of LANES columns at one step, from a matrix whose rows are in one piece. */
INLINE Vector words_across(Matrix source, long step, int pairs) {
    if (!pairs) return load_vector(part_of(source, step, 0).at, source.is_narrow);
    return (Vector)(load_halves(part_of(source, 2 * step, 0).at) | load_halves(part_of(source, 2 * step + 1, 0).at) << 16);
}

/* Half a panel. Returns how many steps it has filled, which is none for unusual strides. */
INLINE long fill_half(float *panel, Matrix source, long steps, int pairs) {
    if (source.column == 1) {
        for (long step = 0; step < steps; step++) *(Vector *)(panel + step * COLUMNS) = words_across(source, step, pairs);
        return steps;
    }
    if (source.row != 1 || steps < LANES) return 0;
    for (long next = 0; next < steps; next += LANES) {
        long step = MIN(next, steps - LANES); /* the last square may overlap the one before it */
        Vector square[LANES];
        UNROLLED(column, LANES) {
            const char *at = part_of(source, step << pairs, column).at;
            __builtin_prefetch(at + LANES * source.column * (source.is_narrow ? 2 : 4), 0, 2);
            square[column] = load_vector(at, source.is_narrow && !pairs);
        }
        transpose(square);
        UNROLLED(row, LANES) *(Vector *)(panel + (step + row) * COLUMNS) = square[row];
    }
    return steps;
}

/* Copies `depth` x `columns` of `source`. The columns that are left over become zero. */
NOT_INLINE void fill_panel(float *panel, Matrix source, long depth, long columns, int pairs) {
    for (long left = 0; left < COLUMNS; left += LANES) {
        Matrix own = part_of(source, 0, left);
        long done = 0;
        if (columns <= left) {
            for (; done < words_in(depth, pairs); done++) *(Vector *)(panel + done * COLUMNS + left) = (Vector){0};
        } else if (columns >= left + LANES)
            done = pairs ? fill_half(panel + left, own, depth / 2, 1) : fill_half(panel + left, own, depth, 0);
        if (done << pairs < depth) {
            View rest = {panel + done * COLUMNS + left, COLUMNS, 1};
            copy_words(rest, part_of(own, done << pairs, 0), depth - (done << pairs), columns - left, LANES, pairs);
        }
    }
}

/* The reverse, for float32 words: each of the panel's first `columns` becomes a row of `out`. */
NOT_INLINE void store_as_rows(const float *panel, Matrix out, long depth, long columns) {
    for (long left = 0; left < columns; left += LANES) {
        long step = 0, count = MIN(LANES, columns - left);
        for (; step + LANES <= depth; step += LANES) {
            Vector square[LANES];
            UNROLLED(row, LANES) square[row] = *(const Vector *)(panel + (step + row) * COLUMNS + left);
            transpose(square);
            UNROLLED(row, LANES) if (row < count) store_vector(part_of(out, left + row, step).at, square[row], out.is_narrow);
        }
        for (; step < depth; step++)
            for (long row = left; row < left + count; row++) set_element(out, row, step, panel[step * COLUMNS + row]);
    }
}
