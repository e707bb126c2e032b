/* Attention over a pool of keys. A task takes COLUMNS neighbouring queries that share a key head. The keys that several
   of their tokens list are multiplied as tiles, with a query in each lane, and the rest token by token. */

#include "tile.h"

#define CACHED_KEYS (8 * ROWS)
#define WIDEST 512
#define LEAST_SHARED 16

/* New tensors have a row for each token, with its heads side by side. The pool has a row for each head and slot. */
typedef struct {
    Typed query, keys, values, out;
    const float *sinks;
    const int32_t *table;
    const int64_t *positions, *rows;
    long tokens, heads, key_heads, size, value_size, slots, table_stride, window;
    float scale, cap;
} Cached;

/* The running softmax of each query. Query n of a key head is head n % group of token n / group. */
typedef struct {
    long key_head, first, count;
    float top[COLUMNS], total[COLUMNS], query[COLUMNS * WIDEST] ALIGNED, mixed[COLUMNS * WIDEST] ALIGNED;
} Softmax;

INLINE const int32_t *slots_of(const Cached *c, long token) {
    return c->table + (c->rows ? c->rows[token] : token) * c->table_stride;
}

INLINE long asker_of(const Cached *c, const Softmax *s, long lane) { return (s->first + lane) / (c->heads / c->key_heads); }

INLINE float capped(float score, float cap) { return cap - 2 * cap / (exponential(2 / cap * score) + 1); }

static void copy_stored(const Cached *c, Typed pool, long head, const int32_t *slots, long count, long size, float *to) {
    for (long key = 0; key < count; key++, to += size) {
        const float *values = reading(pool, head * c->slots + slots[key], 0, size, to);
        if (values != to) memcpy(to, values, size * sizeof *to);
    }
}

/* A row's slots lie scattered in the pool, where the chip does not look ahead by itself. */
INLINE void fetch_stored(Typed pool, long first_row, const int32_t *slots, long count) {
    for (long key = 0; key < count; key++)
        for (long at = 0; at < pool.row_bytes; at += 64) __builtin_prefetch(place(pool, first_row + slots[key], 0) + at, 0, 2);
}

/* The lanes from `first` to `last` attend to the keys before `end`, which all of their rows list. */
static void attend_together(const Cached *c, Softmax *s, long first, long last, long end) {
    float query[WIDEST][COLUMNS] ALIGNED, mixed[WIDEST][COLUMNS] ALIGNED, scores[CACHED_KEYS][COLUMNS] ALIGNED;
    float stored[CACHED_KEYS * WIDEST] ALIGNED, top[COLUMNS], total[COLUMNS], higher[COLUMNS], decay[COLUMNS];
    int32_t oldest[COLUMNS];
    long start = end;
    for (long lane = 0; lane < COLUMNS; lane++) {
        long own = MIN(first + lane, last - 1);
        oldest[lane] = MAX(c->positions[asker_of(c, s, own)] - c->window + 1, 0), start = MIN(start, oldest[lane]);
        top[lane] = higher[lane] = s->top[own], total[lane] = s->total[own];
    }
    fill_panel(query[0], matrix_of((View){s->query + first * c->size, 1, c->size}), c->size, last - first, 0);
    memset(mixed, 0, c->value_size * sizeof mixed[0]);
    for (const int32_t *slots = slots_of(c, asker_of(c, s, first)); start < end; start += CACHED_KEYS) {
        long count = MIN(CACHED_KEYS, end - start);
        copy_stored(c, c->keys, s->key_head, slots + start, count, c->size, stored);
        multiply_small((View){stored, c->size, 1}, PANEL(query), PANEL(scores), count, COLUMNS, c->size, 0, 0);
        for (int32_t key = 0, at = start; key < count; key++, at++) {
            float *own = scores[key];
            if (c->cap) EACH(lane) own[lane] = capped(own[lane], c->cap);
            EACH(lane) {
                own[lane] = at >= oldest[lane] ? own[lane] : -__builtin_inff();
                higher[lane] = own[lane] > higher[lane] ? own[lane] : higher[lane];
            }
        }
        EACH(lane) decay[lane] = exponential(top[lane] - higher[lane]), total[lane] *= decay[lane], top[lane] = higher[lane];
        for (long key = 0; key < count; key++)
            EACH(lane) total[lane] += scores[key][lane] = exponential(scores[key][lane] - top[lane]);
        for (long row = 0; row < c->value_size; row++) EACH(lane) mixed[row][lane] *= decay[lane];
        copy_stored(c, c->values, s->key_head, slots + start, count, c->value_size, stored);
        multiply_small((View){stored, 1, c->value_size}, PANEL(scores), PANEL(mixed), c->value_size, COLUMNS, count, 1, 0);
    }
    for (long lane = first; lane < last; lane++) {
        s->top[lane] = top[lane - first], s->total[lane] = total[lane - first];
        for (long at = 0; at < c->value_size; at++) s->mixed[lane * c->value_size + at] = mixed[at][lane - first];
    }
}

/* The lanes from `first` to `last`, which are one token's, attend to its keys from `start` on. */
static void attend_alone(const Cached *c, Softmax *s, long first, long last, long start) {
    float stored[CACHED_KEYS * WIDEST] ALIGNED, weights[COLUMNS][CACHED_KEYS] ALIGNED;
    const long token = asker_of(c, s, first), end = c->positions[token] + 1, size = c->size, width = c->value_size;
    const int32_t *slots = slots_of(c, token);
    for (start = MAX(start, end - c->window); start < end; start += CACHED_KEYS) {
        const long count = MIN(CACHED_KEYS, end - start);
        fetch_stored(c->keys, s->key_head * c->slots, slots + start, count);
        copy_stored(c, c->keys, s->key_head, slots + start, count, size, stored);
        fetch_stored(c->values, s->key_head * c->slots, slots + start, count);
        for (long lane = first; lane < last; lane++) {
            const float *query = s->query + lane * size;
            float *own = weights[lane], top = s->top[lane], sum = 0;
            for (long key = 0; key < count && size % LANES; key++) own[key] = dot(query, stored + key * size, size);
            for (long key = 0; key < count && !(size % LANES); key += 4) {
                Vector sums[4] = {{0}};
                for (long at = 0; at < size; at += LANES)
                    UNROLLED(each, 4) sums[each] += *(Vector *)(query + at) * *(Vector *)(stored + MIN(key + each, count - 1) * size + at);
                *(Quarter *)(own + key) = add_across(sums[0], sums[1], sums[2], sums[3]);
            }
            for (long key = 0; key < count && c->cap; key++) own[key] = capped(own[key], c->cap);
#pragma omp simd reduction(max : top)
            for (long key = 0; key < count; key++) top = own[key] > top ? own[key] : top;
#pragma omp simd reduction(+ : sum)
            for (long key = 0; key < count; key++) sum += own[key] = exponential(own[key] - top);
            float decay = exponential(s->top[lane] - top), *mixed = s->mixed + lane * width;
            s->total[lane] = s->total[lane] * decay + sum, s->top[lane] = top;
#pragma omp simd
            for (long at = 0; at < width; at++) mixed[at] *= decay;
        }
        copy_stored(c, c->values, s->key_head, slots + start, count, width, stored);
        for (long lane = first; lane < last; lane++) {
            float *mixed = s->mixed + lane * width;
            long at = 0;
            for (; at + 4 * LANES <= width; at += 4 * LANES) {
                Vector sums[4] = {{0}};
                for (long key = 0; key < count; key++)
                    UNROLLED(each, 4) sums[each] += weights[lane][key] * ((Vector *)(stored + key * width + at))[each];
                UNROLLED(each, 4) ((Vector *)(mixed + at))[each] += sums[each];
            }
            for (long key = 0; key < count && at < width; key++)
                for (long rest = at; rest < width; rest++) mixed[rest] += weights[lane][key] * stored[key * width + rest];
        }
    }
}

/* How many of their first `most` keys two tokens have in common. */
static long common_keys(const Cached *c, long one, long other, long most) {
    const int32_t *left = slots_of(c, one), *right = slots_of(c, other);
    long count = 0;
    most = MIN(most, c->positions[other] + 1);
    if (left == right) return most;
    while (count < most && left[count] == right[count]) count++;
    return count;
}

static void attend_cached_task(const void *job, long index) {
    const Cached *c = job;
    const long group = c->heads / c->key_heads, queries = c->tokens * group, tasks = PARTS(queries, COLUMNS);
    Softmax s;
    float buffer[WIDEST] ALIGNED;
    s.key_head = index / tasks, s.first = index % tasks * COLUMNS, s.count = MIN(COLUMNS, queries - s.first);
    memset(s.mixed, 0, s.count * c->value_size * sizeof(float));
    for (long lane = 0; lane < s.count; lane++) {
        long head = s.key_head * group + (s.first + lane) % group;
        const float *query = reading(c->query, asker_of(c, &s, lane), head * c->size, c->size, buffer);
        for (long at = 0; at < c->size; at++) s.query[lane * c->size + at] = c->scale * query[at];
        s.top[lane] = c->sinks ? c->sinks[head] : -1e30f, s.total[lane] = c->sinks != 0;
    }
    for (long first = 0, last; first < s.count; first = last) {
        long token = asker_of(c, &s, first), shared = c->positions[token] + 1;
        for (last = MIN(s.count, (token + 1) * group - s.first); last < s.count; last = MIN(s.count, last + group)) {
            long common = common_keys(c, token, asker_of(c, &s, last), shared);
            if (common < LEAST_SHARED || (2 * common < shared && last - first >= COLUMNS / 4)) break;
            shared = common;
        }
        if (last - first < COLUMNS / 4 || shared < LEAST_SHARED)
            shared = 0;
        else
            attend_together(c, &s, first, last, shared);
        for (long lane = first, next; lane < last; lane = next) {
            next = MIN(last, (asker_of(c, &s, lane) + 1) * group - s.first);
            attend_alone(c, &s, lane, next, shared);
        }
    }
    for (long lane = 0; lane < s.count; lane++) {
        long token = asker_of(c, &s, lane), column = (s.key_head * group + (s.first + lane) % group) * c->value_size;
        float *out = writing(c->out, token, column, buffer), share = 1 / s.total[lane];
        for (long at = 0; at < c->value_size; at++) out[at] = s.mixed[lane * c->value_size + at] * share;
        write_back(c->out, token, column, c->value_size, out);
    }
}

void cached_attention(Typed query, Typed key, Typed value, Typed keys, Typed values, Typed out, float *sinks,
                      int32_t *table, int64_t *positions, int64_t *rows, long tokens, long heads, long key_heads,
                      long size, long value_size, long slots, long table_stride, long window, double scale, double cap) {
    Cached c = {query, keys, values, out, sinks, table, positions, rows, tokens, heads, key_heads, size, value_size,
                slots, table_stride, window ? window : 1 << 30, scale, cap};
    for (long token = 0; token < tokens; token++)
        for (long head = 0, slot = slots_of(&c, token)[positions[token]]; head < key_heads; head++) {
            memcpy(place(keys, head * slots + slot, 0), place(key, token, head * size), keys.row_bytes);
            memcpy(place(values, head * slots + slot, 0), place(value, token, head * value_size), values.row_bytes);
        }
    in_parallel(attend_cached_task, &c, key_heads * PARTS(tokens * (heads / key_heads), COLUMNS));
}
