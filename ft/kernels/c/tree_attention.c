/* Flash attention over a tree of segments. COLUMNS queries of one head lie across the lanes and keys go by in rows, so
   the softmax needs no sums across lanes. With `pairs`, the products take bfloat16, two in each word. */

#include "tile.h"

#define KEYS (16 * ROWS)
#define LARGEST_HEAD 512

/* Keys or values. A `Typed` has a row for each token, with its heads side by side. `words` is a copy by head, with room
   for [key heads, even tokens, size] floats. The gradient is summed in `parts`, so that no two tasks add to one place. */
typedef struct {
    Typed given, grad;
    float *words, *parts;
    long size;
} Keys;

/* `sinks` has a score for each head, or is null. */
typedef struct {
    Typed query, output, grad, grad_query;
    Keys key, value;
    float *sinks, *sums;
    const int32_t *reach, *positions;
    long tokens, heads, key_heads, window, parts;
    float scale, cap;
    int pairs;
} Attention;

/* Some neighbouring queries of one head, and the run of keys that they have come to. */
typedef struct {
    long head, key_head, first, count, first_key, key_count, earliest;
    int32_t positions[COLUMNS];
    float panel[LARGEST_HEAD][COLUMNS] ALIGNED, scores[KEYS][COLUMNS] ALIGNED;
} Queries;

INLINE Matrix of_queries(const Queries *q, Typed tensor, long size) {
    return part_of(strided(tensor), q->first, q->head * size);
}

/* A head's words have a row for each token. With pairs those take half the room, and the other half has a row for each
   two tokens, with both in each word. */
INLINE float *token_words(const Attention *a, const Keys *keys, long head, long token) {
    return keys->words + head * (a->tokens + a->tokens % 2) * keys->size + (token * keys->size >> a->pairs);
}

INLINE float *token_pair_words(const Attention *a, const Keys *keys, long head, long even_token) {
    return token_words(a, keys, head, (a->pairs ? a->tokens + a->tokens % 2 : 0) + even_token);
}

/* A row of words for each two rows of `source`. An odd row is paired with itself. */
static void pair_rows(float *words, Matrix source, long rows, long size) {
    for (long row = 0; row < rows; row += 2, words += size)
        for (long at = 0; at < size; at += LANES) {
            Matrix own = {part_of(source, row, at).at, row + 1 < rows ? source.row : 0, 1, 1};
            *(Vector *)(words + at) = words_across(own, 0, 1);
        }
}

static void copy_two_tokens(const Attention *a, const Keys *keys, long first) {
    long count = MIN(2, a->tokens - first), size = keys->size;
    for (long head = 0; head < a->key_heads; head++) {
        Matrix source = part_of(strided(keys->given), first, head * size);
        for (long own = 0; own < count; own++) {
            float *target = token_words(a, keys, head, first + own);
            if (source.is_narrow && !a->pairs)
                reading(keys->given, first + own, head * size, size, target);
            else
                memcpy(target, part_of(source, own, 0).at, 4 * size >> a->pairs);
        }
        if (a->pairs) pair_rows(token_pair_words(a, keys, head, first), source, count, size);
    }
}

static void copy_keys_and_values(const void *job, long pair) {
    const Attention *a = job;
    copy_two_tokens(a, &a->key, 2 * pair);
    copy_two_tokens(a, &a->value, 2 * pair);
}

/* `out`, [keys, lanes], becomes the run of keys times a panel of queries. */
static void keys_times(const Attention *a, const Queries *q, const Keys *keys, View panel, View out) {
    View rows = {token_words(a, keys, q->key_head, q->first_key), keys->size >> a->pairs, 1};
    multiply_small(rows, panel, out, q->key_count, COLUMNS, keys->size >> a->pairs, 0, a->pairs);
}

/* `out`, [size, lanes], gains the run of keys under `weights`, [keys, lanes]. */
static void add_weighted(const Attention *a, const Queries *q, const Keys *keys, float weights[][COLUMNS], View out) {
    float paired[KEYS / 2][COLUMNS] ALIGNED;
    for (long row = 0; row < q->key_count && a->pairs; row += 2)
        for (long at = 0; at < COLUMNS; at += LANES) {
            Vector next = {0};
            if (row + 1 < q->key_count) next = *(Vector *)(weights[row + 1] + at);
            *(Vector *)(paired[row / 2] + at) = as_pairs(*(Vector *)(weights[row] + at), next);
        }
    View columns = {token_pair_words(a, keys, q->key_head, q->first_key), 1, keys->size};
    long depth = words_in(q->key_count, a->pairs);
    multiply_small(columns, a->pairs ? PANEL(paired) : PANEL(weights), out, keys->size, COLUMNS, depth, 1, a->pairs);
}

/* A part of the keys' gradient gains `weights`, [keys, lanes], times the queries' `rows`. */
static void add_to_keys(const Attention *a, const Queries *q, const Keys *keys, long part, float weights[][COLUMNS],
                        View rows) {
    float narrow[KEYS][COLUMNS / 2] ALIGNED;
    Typed by_lanes = {(char *)narrow, sizeof narrow[0], 1};
    for (long row = 0; row < q->key_count && a->pairs; row++) write_back(by_lanes, row, 0, COLUMNS, weights[row]);
    View left = a->pairs ? (View){narrow[0], COLUMNS / 2, 1} : PANEL(weights);
    View out = {keys->parts + (part * a->tokens + q->first_key) * keys->size, keys->size, 1};
    multiply_small(left, rows, out, q->key_count, keys->size, words_in(q->count, a->pairs), 1, a->pairs);
}

static void begin(const Attention *a, Queries *q, long head, long first) {
    q->head = head;
    q->key_head = head / (a->heads / a->key_heads);
    q->first = first;
    q->count = MIN(COLUMNS, a->tokens - first);
    q->first_key = q->key_count = 0;
    q->earliest = INT32_MAX;
    for (long lane = 0; lane < COLUMNS; lane++) {
        q->positions[lane] = a->positions[first + MIN(lane, q->count - 1)];
        q->earliest = MIN(q->earliest, q->positions[lane]);
    }
    fill_panel(q->panel[0], flipped(of_queries(q, a->query, a->key.size)), a->key.size, q->count, a->pairs);
}

INLINE int may_be_seen(const Attention *a, const Queries *q, long key) {
    return a->reach[key] > q->first && q->earliest - a->positions[key] < a->window;
}

/* Moves on to the next keys that one of the queries may see. A run is widened to whole pairs. */
static int next_keys(const Attention *a, Queries *q) {
    long key = q->first_key + q->key_count, end = q->first + q->count;
    while (key < end && !may_be_seen(a, q, key)) key = a->reach[key] <= q->first ? a->reach[key] : key + 1;
    if (key >= end) return 0;
    q->first_key = key - key % 2;
    while (key < end && key - q->first_key < KEYS && may_be_seen(a, q, key)) key++;
    q->key_count = MIN(key + key % 2, end) - q->first_key;
    return 1;
}

static void score(const Attention *a, Queries *q) {
    const float cap = a->cap, scale = a->scale;
    keys_times(a, q, &a->key, PANEL(q->panel), PANEL(q->scores));
    for (long row = 0; row < q->key_count; row++) {
        float *scores = q->scores[row];
        long key = q->first_key + row;
        int32_t start = key - q->first, end = a->reach[key] - q->first, too_late = a->positions[key] + a->window;
        if (cap) EACH(lane) scores[lane] = (cap - 2 * cap / (exponential(2 * scale / cap * scores[lane]) + 1)) / scale;
        EACH(lane) {
            int is_seen = (lane >= start) & (lane < end) & (q->positions[lane] < too_late);
            scores[lane] = is_seen ? scale * scores[lane] : -__builtin_inff();
        }
    }
}

static void attend(const void *job, long index) {
    const Attention *a = job;
    const long head = index / PARTS(a->tokens, COLUMNS), size = a->value.size;
    Queries q;
    float mixed[LARGEST_HEAD][COLUMNS] ALIGNED, top[COLUMNS], total[COLUMNS], higher[COLUMNS], decay[COLUMNS];
    begin(a, &q, head, index % PARTS(a->tokens, COLUMNS) * COLUMNS);
    memset(mixed, 0, size * sizeof mixed[0]);
    const float sink = a->sinks ? a->sinks[head] : -1e30f;
    EACH(lane) top[lane] = higher[lane] = sink, total[lane] = a->sinks != 0;
    while (next_keys(a, &q)) {
        score(a, &q);
        for (long row = 0; row < q.key_count; row++)
            EACH(lane) higher[lane] = q.scores[row][lane] > higher[lane] ? q.scores[row][lane] : higher[lane];
        EACH(lane) {
            decay[lane] = exponential(top[lane] - higher[lane]);
            total[lane] *= decay[lane];
            top[lane] = higher[lane];
        }
        for (long row = 0; row < q.key_count; row++)
            EACH(lane) total[lane] += q.scores[row][lane] = exponential(q.scores[row][lane] - top[lane]);
        for (long row = 0; row < size; row++) EACH(lane) mixed[row][lane] *= decay[lane];
        add_weighted(a, &q, &a->value, q.scores, PANEL(mixed));
    }
    for (long lane = 0; lane < q.count; lane++)
        a->sums[head * a->tokens + q.first + lane] = top[lane] + __builtin_logf(total[lane]);
    EACH(lane) decay[lane] = 1 / total[lane];
    for (long row = 0; row < size; row++) EACH(lane) mixed[row][lane] *= decay[lane];
    store_as_rows(mixed[0], of_queries(&q, a->output, size), size, q.count);
}

/* The queries' own rows of a tensor as words, padded to whole tiles. */
static View padded_rows(const Attention *a, const Queries *q, Typed tensor, long size, float *buffer) {
    View rows = {buffer, PARTS(size, COLUMNS) * COLUMNS, 1};
    if (a->pairs) pair_rows(buffer, of_queries(q, tensor, size), q->count, size);
    for (long lane = 0; lane < q->count && !a->pairs; lane++) {
        float *row = from(rows, lane, 0).at;
        const float *source = reading(tensor, q->first + lane, q->head * size, size, row);
        if (source != row) memcpy(row, source, size * sizeof *row);
        for (long at = size; at < rows.row; at++) row[at] = 0;
    }
    return rows;
}

static void differentiate_queries(const Attention *a, long head, long first, long part) {
    const long size = a->key.size, value_size = a->value.size;
    const float inverse_cap = a->cap ? 1 / a->cap : 0, scale = a->scale;
    Queries q;
    float grads[LARGEST_HEAD][COLUMNS] ALIGNED, grad_query[LARGEST_HEAD][COLUMNS] ALIGNED;
    float grad_scores[KEYS][COLUMNS] ALIGNED, buffers[2][COLUMNS * LARGEST_HEAD] ALIGNED;
    float sums[COLUMNS] = {0}, along[COLUMNS] = {0};
    begin(a, &q, head, first);
    fill_panel(grads[0], flipped(of_queries(&q, a->grad, value_size)), value_size, q.count, a->pairs);
    memset(grad_query, 0, size * sizeof grad_query[0]);
    for (long lane = 0; lane < q.count; lane++) {
        const float *output = reading(a->output, first + lane, head * value_size, value_size, buffers[0]);
        along[lane] = dot(reading(a->grad, first + lane, head * value_size, value_size, buffers[1]), output, value_size);
        sums[lane] = a->sums[head * a->tokens + first + lane];
    }
    View query_rows = padded_rows(a, &q, a->query, size, buffers[0]);
    View grad_rows = padded_rows(a, &q, a->grad, value_size, buffers[1]);
    while (next_keys(a, &q)) {
        score(a, &q);
        keys_times(a, &q, &a->value, PANEL(grads), PANEL(grad_scores));
        for (long row = 0; row < q.key_count; row++)
            EACH(lane) {
                float capped = q.scores[row][lane] * inverse_cap;
                float weight = exponential(q.scores[row][lane] - sums[lane]);
                float slope = weight == 0 ? 0 : scale * (1 - capped * capped); /* a masked score is infinite */
                q.scores[row][lane] = weight;
                grad_scores[row][lane] = weight * slope * (grad_scores[row][lane] - along[lane]);
            }
        add_weighted(a, &q, &a->key, grad_scores, PANEL(grad_query));
        add_to_keys(a, &q, &a->value, part, q.scores, grad_rows);
        add_to_keys(a, &q, &a->key, part, grad_scores, query_rows);
    }
    store_as_rows(grad_query[0], of_queries(&q, a->grad_query, size), size, q.count);
}

/* The parts of one key head take its blocks of queries in turn. */
static void differentiate_part(const void *job, long part) {
    const Attention *a = job;
    long keys = a->tokens * a->key.size, values = a->tokens * a->value.size, group = a->heads / a->key_heads;
    memset(a->key.parts + part * keys, 0, keys * sizeof(float));
    memset(a->value.parts + part * values, 0, values * sizeof(float));
    for (long block = part / a->key_heads; block < group * PARTS(a->tokens, COLUMNS); block += a->parts)
        differentiate_queries(a, part % a->key_heads * group + block % group, block / group * COLUMNS, part);
}

static void add_parts(const Attention *a, const Keys *keys, long token) {
    const long size = keys->size;
    for (long head = 0; head < a->key_heads; head++) {
        float buffer[LARGEST_HEAD], *total = writing(keys->grad, token, head * size, buffer);
        for (long part = 0; part < a->parts; part++) {
            const float *own = keys->parts + ((part * a->key_heads + head) * a->tokens + token) * size;
#pragma omp simd
            for (long at = 0; at < size; at++) total[at] = (part ? total[at] : 0) + own[at];
        }
        write_back(keys->grad, token, head * size, size, total);
    }
}

static void add_parts_of_token(const void *job, long token) {
    const Attention *a = job;
    add_parts(a, &a->key, token);
    add_parts(a, &a->value, token);
}

/* Without `grad` this is the forward pass. All the `Typed` have one type. */
void tree_attention(Typed query, Typed key, Typed value, Typed output, Typed grad, Typed grad_query, Typed grad_key,
                    Typed grad_value, float *key_words, float *value_words, float *key_parts, float *value_parts,
                    float *sinks, float *sums, int32_t *reach, int32_t *positions, long tokens, long heads,
                    long key_heads, long size, long value_size, long window, long parts, double scale, double cap) {
    Keys keys = {key, grad_key, key_words, key_parts, size};
    Keys values = {value, grad_value, value_words, value_parts, value_size};
    int pairs = HAS_PAIRS && query.is_narrow && size % COLUMNS == 0 && value_size % COLUMNS == 0;
    Attention a = {query, output, grad, grad_query, keys, values, sinks, sums, reach, positions, tokens, heads,
                   key_heads, window ? MIN(window, 1 << 30) : 1 << 30, parts, scale, cap, pairs};
    for_each_row(copy_keys_and_values, &a, PARTS(tokens, 2), 2 * key_heads * (size + value_size));
    if (!grad.at) {
        in_parallel(attend, &a, heads * PARTS(tokens, COLUMNS));
        return;
    }
    in_parallel(differentiate_part, &a, parts * key_heads);
    for_each_row(add_parts_of_token, &a, tokens, key_heads * (size + value_size));
}
