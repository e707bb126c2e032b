/* A matrix product. A block of `b` is copied into panels that stay in the core's own cache, while `a` goes by. */

#include <cpuid.h>

#include "products.h"
#include "tile.h"

#define BLOCK_WORDS (LANES == 16 ? 128 * 1024 : 54 * 1024) /* about half of such a chip's L2 cache */
#define USUAL_DEPTH (LANES == 16 ? 640 : 320)              /* words, so that a tile's rows of `a` stay in L1 */
#define MOST_DEPTH 1616                                    /* for a bfloat16 result, which is rounded after each block */
#define LINE 64                                            /* bytes in a line of the cache */
#define COPIED_ROWS 16

typedef struct {
    Matrix a, b, out;
    long rows, columns, depth, block_depth, across, down;
    float scale;
    int adds, pairs;
} Product;

/* In the order of its memory, as far as that is known. */
static void fill_panels(float *panels, Matrix b, long depth, long width, int pairs) {
    long part = b.column == 1 ? COPIED_ROWS : depth, words = words_in(depth, pairs), size = b.is_narrow ? 2 : 4;
    for (long row = 0; row < depth; row += part)
        for (long column = 0; column < width; column += COLUMNS) {
            for (long next = row + part; next < MIN(row + 2 * part, depth); next++)
                for (long at = 0; at < COLUMNS * size; at += LINE) __builtin_prefetch(part_of(b, next, column).at + at, 0, 2);
            float *target = panels + column * words + (row >> pairs) * COLUMNS;
            fill_panel(target, part_of(b, row, column), MIN(part, depth - row), MIN(COLUMNS, width - column), pairs);
        }
}

/* The rows of `a` up to `readable` times the panel at `column`, for `rows` rows of the result. */
INLINE void tile_product(const Product *p, Shape shape, View a, long readable, float *panels, long row, long rows,
                         long column, Ahead ahead) {
    Tile tile;
    long words = words_in(p->depth, shape.pairs);
    multiply_tile(&tile, shape, a, readable, (View){panels + column * words, COLUMNS, 1}, words, ahead);
    store_tile(&tile, shape, part_of(p->out, row, column), rows, MIN(COLUMNS, p->columns - column), p->scale, p->adds);
}

/* Here `a` is used so briefly that reading it is the limit, so it is read in place. */
INLINE void thin_rows(const Product *p, float *panels, int pairs) {
    for (long row = 0; row < p->rows; row += ROWS)
        for (long column = 0; column < p->columns; column += COLUMNS) {
            View a = {(float *)part_of(p->a, row, 0).at, p->a.row >> pairs, 1};
            /* The next rows are fetched in the order of memory, as if nothing lay between them. */
            Ahead ahead = {{part_of(p->a, row + ROWS, 0).at, WORDS_IN_LINE << pairs, ROWS, pairs}, ROWS};
            long rows = MIN(ROWS, p->rows - row);
            if (p->columns - column > LANES)
                tile_product(p, (Shape){ROWS, 2, pairs}, a, rows, panels, row, rows, column, ahead);
            else /* under AVX-512, LoRA's usual rank is one vector */
                tile_product(p, (Shape){ROWS, 1, pairs}, a, rows, panels, row, rows, column, ahead);
        }
}

NOT_INLINE void multiply_thin(const Product *p, float *panels) {
    if (HAS_PAIRS && p->pairs)
        thin_rows(p, panels, 1);
    else
        thin_rows(p, panels, 0);
}

/* A copy of a tile's rows of `a` needs one pointer for all, and never collides with itself in the cache. */
static void copy_rows(float copy[][MOST_DEPTH], Matrix a, long rows, long depth, int pairs) {
    long steps = depth >> pairs, done = 0;
    if (a.column == 1) {
        Typed source = by_rows(a);
        for (long row = 0; row < rows; row++)
            if (a.is_narrow && !pairs)
                reading(source, row, 0, steps, copy[row]);
            else
                memcpy(copy[row], place(source, row, 0), 4 * steps);
        done = steps;
    }
    /* A whole vector is read from each column, so the last columns are left out: it could end past the matrix. */
    for (; a.row == 1 && a.column > 1 && (done + LANES + 1) * a.column + LANES <= steps * a.column; done += LANES) {
        Vector square[LANES];
        UNROLLED(step, LANES) square[step] = words_across(flipped(a), done + step, pairs);
        transpose(square);
        UNROLLED(row, MOST_ROWS) *(Vector *)(copy[row] + done) = square[row];
    }
    Matrix rest = flipped(part_of(a, 0, done << pairs));
    copy_words((View){copy[0] + done, 1, MOST_DEPTH}, rest, depth - (done << pairs), rows, rows, pairs);
}

/* Some copied rows times all the panels. Meanwhile the next rows of `a`, and the next tile of `out`, are fetched. */
INLINE void wide_rows(const Product *p, float copy[][MOST_DEPTH], long row, long rows, float *panels, int pairs) {
    const long rows_per_tile = p->a.column == 1 ? PARTS(MOST_ROWS, PARTS(p->columns, COLUMNS)) : 0;
    const View a = {copy[0], MOST_DEPTH, 1};
    for (long column = 0, fetched = 0; column < p->columns; column += COLUMNS, fetched += rows_per_tile) {
        Ahead ahead = {part_of(p->a, row + rows + fetched, 0), MIN(rows_per_tile, MOST_ROWS - fetched)};
        for (long own = row; own < row + rows && p->depth > THIN; own++) {
            __builtin_prefetch(part_of(p->out, own, column + COLUMNS - 1).at, 1);
            __builtin_prefetch(part_of(p->out, own, column + LANES - 1).at, 1);
        }
        if (p->columns - column > LANES)
            tile_product(p, (Shape){MOST_ROWS, 2, pairs}, a, MOST_ROWS, panels, row, rows, column, ahead);
        else
            tile_product(p, (Shape){MOST_ROWS, 1, pairs}, a, MOST_ROWS, panels, row, rows, column, ahead);
    }
}

NOT_INLINE void multiply_wide(const Product *p, float *panels) {
    float copy[MOST_ROWS][MOST_DEPTH] ALIGNED;
    for (long row = 0; row < p->rows; row += MOST_ROWS) {
        long rows = MIN(MOST_ROWS, p->rows - row);
        copy_rows(copy, part_of(p->a, row, 0), rows, p->depth, p->pairs);
        for (long spare = rows; spare < MOST_ROWS; spare++) memset(copy[spare], 0, 4 * words_in(p->depth, p->pairs));
        if (HAS_PAIRS && p->pairs)
            wide_rows(p, copy, row, rows, panels, 1);
        else
            wide_rows(p, copy, row, rows, panels, 0);
    }
}

INLINE int is_read_in_place(const Product *p) {
    int has_words = p->pairs ? p->depth % 2 == 0 && p->a.row % 2 == 0 : !p->a.is_narrow;
    return p->columns <= THIN && p->a.column == 1 && has_words;
}

static void multiply_task(const void *job, long index) {
    const Product *whole = job;
    float panels[BLOCK_WORDS] ALIGNED;
    long top = boundary(whole->rows, MOST_ROWS, index / whole->across, whole->down);
    long left = boundary(whole->columns, LANES, index % whole->across, whole->across);
    Product block = *whole;
    block.rows = boundary(whole->rows, MOST_ROWS, index / whole->across + 1, whole->down) - top;
    block.columns = boundary(whole->columns, LANES, index % whole->across + 1, whole->across) - left;
    block.out = part_of(whole->out, top, left);
    for (long first = 0; first < whole->depth && block.rows && block.columns; first += whole->block_depth) {
        block.a = part_of(whole->a, top, first);
        block.depth = MIN(whole->block_depth, whole->depth - first);
        block.adds = whole->adds || first;
        fill_panels(panels, part_of(whole->b, first, left), block.depth, block.columns, block.pairs);
        (is_read_in_place(whole) ? multiply_thin : multiply_wide)(&block, panels);
    }
}

static void multiply_in_blocks(Matrix a, Matrix b, Matrix out, long rows, long columns, long depth, float scale, int adds) {
    Product p = {a, b, out, rows, columns, depth, 0, 0, 0, scale, adds, HAS_PAIRS && a.is_narrow};
    long threads = omp_get_max_threads(), words = words_in(depth, p.pairs);
    long most_words = out.is_narrow ? MOST_DEPTH : USUAL_DEPTH;
    if (is_read_in_place(&p)) most_words = BLOCK_WORDS / (PARTS(columns, COLUMNS) * COLUMNS);
    long block_words = PARTS(words, PARTS(words, most_words));
    p.block_depth = block_words << p.pairs;
    p.across = PARTS(PARTS(columns, LANES), BLOCK_WORDS / block_words / COLUMNS * 2);
    /* Every thread gets the same share. Parts of the rows each copy `b` again, so few rows are not parted. */
    if (p.across > 1 || rows < columns / 4) {
        while (p.across % threads && (threads % p.across || rows < 32 * threads)) p.across++;
    }
    p.down = PARTS(threads, p.across);
    in_parallel(multiply_task, &p, p.across * p.down);
}

void multiply(Matrix a, Matrix b, Matrix out, long rows, long columns, long depth, double scale, long adds) {
    int has_few_rows = rows <= (a.is_narrow ? 32 : 12) && a.column == 1 && out.column == 1 && out.is_narrow == a.is_narrow;
    if (!rows || !columns || !depth) {
        for (long at = 0; at < rows * columns && !adds; at++) set_element(out, at / columns, at % columns, 0);
    } else if (b.row == 1 && has_few_rows)
        multiply_few_rows(by_rows(a), by_rows(flipped(b)), by_rows(out), rows, columns, depth, scale, adds);
    else if (b.row == 1 && rows <= THIN && THIN < columns) /* as in sampling: the weight is then read in place */
        multiply_in_blocks(flipped(b), flipped(a), flipped(out), columns, rows, depth, scale, adds);
    else if (a.row == 1 && columns <= THIN && rows % LANES == 0) /* as for an adapter's gradient */
        sum_outer_products(flipped(a), b, out, depth, rows, columns, scale, adds);
    else
        multiply_in_blocks(a, b, out, rows, columns, depth, scale, adds);
}

/* MKL is tuned for float32 only on Intel's chips, and oneDNN is ahead in bfloat16 only with AMX. */
int has_faster_library(long is_narrow) {
    unsigned vendor = 0;
    __get_cpuid_max(0, &vendor);
#ifndef __AMX_BF16__
    if (is_narrow) return 0;
#endif
    return is_narrow || vendor != signature_AMD_ebx;
}
