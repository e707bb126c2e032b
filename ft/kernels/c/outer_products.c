/* `wide.T @ thin`, as for an adapter's gradient. Both have a row for each token. `wide` is read once and in place, a
   few tokens at a time, so the sums live in memory between those. */

#include "products.h"
#include "tile.h"

#define RANKS LANES /* the columns of `thin` whose sums are in registers at once */
#define MOST_WIDTH 768
#define TOKEN_WORDS 24

typedef struct {
    Matrix wide, thin, out;
    long tokens, width, ranks, tasks;
    float scale;
    int adds;
} Outer;

/* For one vector of `wide`'s columns. An odd token is paired with itself, and with a factor of zero. */
INLINE void add_outer_products(Vector *kept, Matrix wide, const float *factors, long tokens, int pairs) {
    Vector sums[RANKS];
    UNROLLED(rank, RANKS) sums[rank] = kept[rank];
#pragma GCC unroll 1
    for (long token = 0; token < tokens; token += 1 + pairs, factors += COLUMNS) {
        Matrix own = part_of(wide, token, 0);
        own.row = token + 1 < tokens ? wide.row : 0;
        Vector words = words_across(own, 0, pairs);
        UNROLLED(half, 1 + pairs) __builtin_prefetch(part_of(wide, token + half + (TOKEN_WORDS << pairs), 0).at, 0, 2);
        UNROLLED(rank, RANKS) add_multiple(sums + rank, factors + rank, &words, (Shape){RANKS, 1, pairs});
    }
    UNROLLED(rank, RANKS) kept[rank] = sums[rank];
}

static void sum_some_columns(const void *job, long index) {
    const Outer o = *(const Outer *)job;
    const int pairs = HAS_PAIRS && o.wide.is_narrow;
    const long left = boundary(o.width, LANES, index, o.tasks), groups = PARTS(o.ranks, RANKS);
    const long vectors = (boundary(o.width, LANES, index + 1, o.tasks) - left) / LANES;
    float panels[THIN / COLUMNS][TOKEN_WORDS][COLUMNS] ALIGNED;
    Vector sums[MOST_WIDTH / LANES * THIN] ALIGNED;
    memset(sums, 0, vectors * groups * RANKS * sizeof(Vector));
    for (long first = 0; first < o.tokens; first += TOKEN_WORDS << pairs) {
        long tokens = MIN(TOKEN_WORDS << pairs, o.tokens - first);
        for (long rank = 0; rank < o.ranks; rank += COLUMNS)
            fill_panel(panels[rank / COLUMNS][0], part_of(o.thin, first, rank), tokens, MIN(COLUMNS, o.ranks - rank), pairs);
        for (long vector = 0; vector < vectors; vector++)
            for (long group = 0; group < groups; group++) {
                Vector *own = sums + (vector * groups + group) * RANKS;
                const float *factors = panels[group / 2][0] + group % 2 * RANKS;
                char *at = part_of(o.wide, first, left + vector * LANES).at;
                if (o.wide.is_narrow)
                    add_outer_products(own, (Matrix){at, o.wide.row, 1, 1}, factors, tokens, HAS_PAIRS);
                else
                    add_outer_products(own, (Matrix){at, o.wide.row, 1, 0}, factors, tokens, 0);
            }
    }
    for (long vector = 0; vector < vectors; vector++)
        for (long group = 0; group < groups; group++) {
            Vector *own = sums + (vector * groups + group) * RANKS;
            float rows[LANES][COLUMNS] ALIGNED;
            Matrix out = part_of(o.out, left + vector * LANES, group * RANKS);
            long ranks = MIN(RANKS, o.ranks - group * RANKS);
            int is_by_ranks = out.row == 1;
            if (!is_by_ranks) transpose(own);
            UNROLLED(row, LANES) *(Vector *)rows[row] = own[row];
            out = is_by_ranks ? flipped(out) : out;
            store_sums(rows, &out, is_by_ranks ? ranks : LANES, is_by_ranks ? LANES : ranks, o.scale, o.adds);
        }
}

static void sum_outer_products(Matrix wide, Matrix thin, Matrix out, long tokens, long width, long ranks, float scale, int adds) {
    long threads = omp_get_max_threads();
    Outer o = {wide, thin, out, tokens, width, ranks, PARTS(PARTS(width, MOST_WIDTH), threads) * threads, scale, adds};
    in_parallel(sum_some_columns, &o, o.tasks);
}
