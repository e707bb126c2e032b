/* Flash attention over a tree of segments. COLUMNS queries of one head lie across the lanes and keys go by in rows, so
   the softmax needs no sums across lanes, and keys and values are read in place. */

#include "tile.h"

#define KEYS (16 * ROWS)
#define LARGEST_HEAD 512

/* A `Typed` has a row for each token, with its heads side by side. Keys and values are [key heads, tokens, size].
   Their gradients are summed in `parts`, each [key heads, tokens, size], so that no two tasks add to one place.
   Values and outputs have `value_size`. `sinks` has a score for each head, or is null. */
typedef struct {
    Typed query, output, grad, grad_query, grad_key, grad_value;
    float *key, *value, *sinks, *sums, *key_parts, *value_parts;
    const int32_t *reach, *positions;
    long tokens, heads, key_heads, size, value_size, window, parts;
    float scale, cap;
} Attention;

/* Some neighbouring queries of one head, and the run of keys that they have come to. */
typedef struct {
    long head, first, count, first_key, key_count, earliest;
    int32_t positions[COLUMNS];
    float scaled[LARGEST_HEAD][COLUMNS] ALIGNED, scores[KEYS][COLUMNS] ALIGNED;
} Queries;

INLINE Matrix of_queries(const Queries *q, Typed tensor, long size) {
    return part_of(strided(tensor), q->first, q->head * size);
}

INLINE View of_keys(const Attention *a, const Queries *q, float *tensor, long head, long size) {
    return (View){tensor + (head * a->tokens + q->first_key) * size, size, 1};
}

static void begin(const Attention *a, Queries *q, long head, long first) {
    q->head = head, q->first = first, q->count = MIN(COLUMNS, a->tokens - first);
    q->first_key = q->key_count = 0, q->earliest = INT32_MAX;
    for (long lane = 0; lane < COLUMNS; lane++) {
        q->positions[lane] = a->positions[first + MIN(lane, q->count - 1)];
        q->earliest = MIN(q->earliest, q->positions[lane]);
    }
    fill_panel(q->scaled[0], flipped(of_queries(q, a->query, a->size)), a->size, q->count, 0);
    for (long row = 0; row < a->size; row++) EACH(lane) q->scaled[row][lane] *= a->scale;
}

INLINE int may_be_seen(const Attention *a, const Queries *q, long key) {
    return a->reach[key] > q->first && q->earliest - a->positions[key] < a->window;
}

/* Moves on to the next keys that one of the queries may see. */
static int next_keys(const Attention *a, Queries *q) {
    long key = q->first_key + q->key_count, end = q->first + q->count;
    while (key < end && !may_be_seen(a, q, key)) key = a->reach[key] <= q->first ? a->reach[key] : key + 1;
    q->first_key = key;
    while (key < end && key - q->first_key < KEYS && may_be_seen(a, q, key)) key++;
    return (q->key_count = key - q->first_key) > 0;
}

static void score(const Attention *a, Queries *q, View keys) {
    const float cap = a->cap;
    multiply_small(keys, PANEL(q->scaled), PANEL(q->scores), q->key_count, COLUMNS, a->size, 0);
    for (long row = 0; row < q->key_count; row++) {
        float *scores = q->scores[row];
        if (cap) EACH(lane) scores[lane] = cap - 2 * cap / (exponential(2 / cap * scores[lane]) + 1);
        long key = q->first_key + row;
        int32_t start = key - q->first, end = a->reach[key] - q->first, too_late = a->positions[key] + a->window;
        EACH(lane) {
            int is_seen = (lane >= start) & (lane < end) & (q->positions[lane] < too_late);
            scores[lane] = is_seen ? scores[lane] : -__builtin_inff();
        }
    }
}

static void attend(const void *job, long index) {
    const Attention *a = job;
    long head = index / PARTS(a->tokens, COLUMNS), key_head = head / (a->heads / a->key_heads);
    Queries q;
    float mixed[LARGEST_HEAD][COLUMNS] ALIGNED, top[COLUMNS], total[COLUMNS], higher[COLUMNS], decay[COLUMNS];
    begin(a, &q, head, index % PARTS(a->tokens, COLUMNS) * COLUMNS);
    memset(mixed, 0, a->value_size * sizeof mixed[0]);
    const float sink = a->sinks ? a->sinks[head] : -1e30f;
    EACH(lane) top[lane] = higher[lane] = sink, total[lane] = a->sinks != 0;
    while (next_keys(a, &q)) {
        score(a, &q, of_keys(a, &q, a->key, key_head, a->size));
        for (long row = 0; row < q.key_count; row++)
            EACH(lane) higher[lane] = q.scores[row][lane] > higher[lane] ? q.scores[row][lane] : higher[lane];
        EACH(lane) {
            decay[lane] = exponential(top[lane] - higher[lane]);
            total[lane] *= decay[lane];
            top[lane] = higher[lane];
        }
        for (long row = 0; row < q.key_count; row++)
            EACH(lane) total[lane] += q.scores[row][lane] = exponential(q.scores[row][lane] - top[lane]);
        for (long row = 0; row < a->value_size; row++) EACH(lane) mixed[row][lane] *= decay[lane];
        View values = transposed(of_keys(a, &q, a->value, key_head, a->value_size));
        multiply_small(values, PANEL(q.scores), PANEL(mixed), a->value_size, COLUMNS, q.key_count, 1);
    }
    for (long lane = 0; lane < q.count; lane++)
        a->sums[head * a->tokens + q.first + lane] = top[lane] + __builtin_logf(total[lane]);
    EACH(lane) decay[lane] = 1 / total[lane];
    for (long row = 0; row < a->value_size; row++) EACH(lane) mixed[row][lane] *= decay[lane];
    store_as_rows(mixed[0], of_queries(&q, a->output, a->value_size), a->value_size, q.count);
}

/* The queries' own rows of a tensor, scaled, and padded to whole tiles. */
static View padded_rows(const Queries *q, Typed tensor, long size, float scale, float *buffer) {
    View rows = {buffer, PARTS(size, COLUMNS) * COLUMNS, 1};
    for (long lane = 0; lane < q->count; lane++) {
        float *row = from(rows, lane, 0).at;
        const float *source = reading(tensor, q->first + lane, q->head * size, size, row);
#pragma omp simd
        for (long at = 0; at < size; at++) row[at] = scale * source[at];
        for (long at = size; at < rows.row; at++) row[at] = 0;
    }
    return rows;
}

static void differentiate_queries(const Attention *a, long head, long first, long part) {
    long key_head = head / (a->heads / a->key_heads), size = a->size, value_size = a->value_size;
    const float inverse_cap = a->cap ? 1 / a->cap : 0;
    Queries q;
    float grads[LARGEST_HEAD][COLUMNS] ALIGNED, grad_query[LARGEST_HEAD][COLUMNS] ALIGNED;
    float grad_scores[KEYS][COLUMNS] ALIGNED, buffers[2][COLUMNS * LARGEST_HEAD] ALIGNED;
    float sums[COLUMNS] = {0}, along[COLUMNS] = {0};
    begin(a, &q, head, first);
    fill_panel(grads[0], flipped(of_queries(&q, a->grad, value_size)), value_size, q.count, 0);
    memset(grad_query, 0, size * sizeof grad_query[0]);
    View query_rows = padded_rows(&q, a->query, size, a->scale, buffers[0]);
    View grad_rows = padded_rows(&q, a->grad, value_size, 1, buffers[1]);
    for (long lane = 0; lane < q.count; lane++) {
        sums[lane] = a->sums[head * a->tokens + first + lane];
        const float *output = reading(a->output, first + lane, head * value_size, value_size, grad_scores[0]);
        along[lane] = dot(from(grad_rows, lane, 0).at, output, value_size);
    }
    while (next_keys(a, &q)) {
        View keys = of_keys(a, &q, a->key, key_head, size), values = of_keys(a, &q, a->value, key_head, value_size);
        score(a, &q, keys);
        multiply_small(values, PANEL(grads), PANEL(grad_scores), q.key_count, COLUMNS, value_size, 0);
        for (long row = 0; row < q.key_count; row++)
            EACH(lane) {
                float capped = q.scores[row][lane] * inverse_cap;
                float weight = exponential(q.scores[row][lane] - sums[lane]);
                float slope = weight == 0 ? 0 : 1 - capped * capped; /* a masked score is infinite */
                q.scores[row][lane] = weight;
                grad_scores[row][lane] = weight * slope * (grad_scores[row][lane] - along[lane]);
            }
        multiply_small(transposed(keys), PANEL(grad_scores), PANEL(grad_query), size, COLUMNS, q.key_count, 1);
        View grad_values = of_keys(a, &q, a->value_parts, part, value_size);
        View grad_keys = of_keys(a, &q, a->key_parts, part, size);
        multiply_small(PANEL(q.scores), grad_rows, grad_values, q.key_count, value_size, q.count, 1);
        multiply_small(PANEL(grad_scores), query_rows, grad_keys, q.key_count, size, q.count, 1);
    }
    for (long row = 0; row < size; row++) EACH(lane) grad_query[row][lane] *= a->scale;
    store_as_rows(grad_query[0], of_queries(&q, a->grad_query, size), size, q.count);
}

/* The parts of one key head take its blocks of queries in turn. */
static void differentiate_part(const void *job, long part) {
    const Attention *a = job;
    long keys = a->tokens * a->size, values = a->tokens * a->value_size, group = a->heads / a->key_heads;
    memset(a->key_parts + part * keys, 0, keys * sizeof(float));
    memset(a->value_parts + part * values, 0, values * sizeof(float));
    for (long block = part / a->key_heads; block < group * PARTS(a->tokens, COLUMNS); block += a->parts)
        differentiate_queries(a, part % a->key_heads * group + block % group, block / group * COLUMNS, part);
}

static void add_parts(const Attention *a, const float *parts, Typed out, long token, long size) {
    for (long head = 0; head < a->key_heads; head++) {
        float buffer[LARGEST_HEAD], *total = writing(out, token, head * size, buffer);
        for (long part = 0; part < a->parts; part++) {
            const float *own = parts + ((part * a->key_heads + head) * a->tokens + token) * size;
#pragma omp simd
            for (long at = 0; at < size; at++) total[at] = (part ? total[at] : 0) + own[at];
        }
        write_back(out, token, head * size, size, total);
    }
}

static void add_parts_of_token(const void *job, long token) {
    const Attention *a = job;
    add_parts(a, a->key_parts, a->grad_key, token, a->size);
    add_parts(a, a->value_parts, a->grad_value, token, a->value_size);
}

/* Without `grad` this is the forward pass. */
void tree_attention(Typed query, Typed output, Typed grad, Typed grad_query, Typed grad_key, Typed grad_value,
                    float *key, float *value, float *sinks, float *sums, float *key_parts, float *value_parts,
                    int32_t *reach, int32_t *positions, long tokens, long heads, long key_heads, long size,
                    long value_size, long window, long parts, double scale, double cap) {
    Attention a = {query, output, grad, grad_query, grad_key, grad_value, key, value, sinks, sums, key_parts,
                   value_parts, reach, positions, tokens, heads, key_heads, size, value_size,
                   window ? MIN(window, 1 << 30) : 1 << 30, parts, scale, cap};
    if (!grad.at) {
        in_parallel(attend, &a, heads * PARTS(tokens, COLUMNS));
        return;
    }
    in_parallel(differentiate_part, &a, parts * key_heads);
    for_each_row(add_parts_of_token, &a, tokens, key_heads * (size + value_size));
}
