/* Matrices of float32 or bfloat16. A row is widened for the arithmetic, and rounded afterwards. */

#pragma once

#include "vector.h"

/* Each row is in one piece. */
typedef struct {
    char *at;
    long row_bytes, is_narrow;
} Typed;

INLINE char *place(Typed matrix, long row, long column) {
    return matrix.at + row * matrix.row_bytes + column * (matrix.is_narrow ? 2 : 4);
}

INLINE float widened(uint16_t bits) {
    union {
        uint32_t bits;
        float value;
    } wide = {(uint32_t)bits << 16};
    return wide.value;
}

INLINE uint16_t rounded(float value) {
    union {
        float value;
        uint32_t bits;
    } wide = {value};
    return value == value ? (wide.bits + 0x7FFF + (wide.bits >> 16 & 1)) >> 16 : 0x7FC0;
}

/* The values where they lie if they are float32, and else in `buffer`. */
INLINE float *reading(Typed matrix, long row, long column, long count, float *buffer) {
    char *start = place(matrix, row, column);
    if (!matrix.is_narrow) return (float *)start;
    long at = 0;
    for (; at + LANES <= count; at += LANES) *(Vector *)(buffer + at) = load_vector(start + 2 * at, 1);
    for (; at < count; at++) buffer[at] = widened(((const uint16_t *)start)[at]);
    return buffer;
}

/* Where to put results before `write_back`. */
INLINE float *writing(Typed matrix, long row, long column, float *buffer) {
    return matrix.is_narrow ? buffer : (float *)place(matrix, row, column);
}

INLINE void write_back(Typed matrix, long row, long column, long count, const float *values) {
    char *start = place(matrix, row, column);
    if (!matrix.is_narrow) return;
    long at = 0;
    for (; at + LANES <= count; at += LANES) store_vector(start + 2 * at, *(const Vector *)(values + at), 1);
    for (; at < count; at++) ((uint16_t *)start)[at] = rounded(values[at]);
}

/* One with any strides, in elements. */
typedef struct {
    char *at;
    long row, column, is_narrow;
} Matrix;

INLINE Matrix matrix_of(View view) { return (Matrix){(char *)view.at, view.row, view.column, 0}; }

INLINE Matrix strided(Typed rows) { return (Matrix){rows.at, rows.row_bytes / (rows.is_narrow ? 2 : 4), 1, rows.is_narrow}; }

INLINE Typed by_rows(Matrix m) { return (Typed){m.at, m.row * (m.is_narrow ? 2 : 4), m.is_narrow}; }

INLINE Matrix flipped(Matrix m) { return (Matrix){m.at, m.column, m.row, m.is_narrow}; }

INLINE Matrix part_of(Matrix m, long row, long column) {
    m.at += (row * m.row + column * m.column) * (m.is_narrow ? 2 : 4);
    return m;
}

INLINE float element(Matrix m, long row, long column) {
    const char *at = part_of(m, row, column).at;
    return m.is_narrow ? widened(*(const uint16_t *)at) : *(const float *)at;
}

INLINE void set_element(Matrix m, long row, long column, float value) {
    char *at = part_of(m, row, column).at;
    if (m.is_narrow)
        *(uint16_t *)at = rounded(value);
    else
        *(float *)at = value;
}
