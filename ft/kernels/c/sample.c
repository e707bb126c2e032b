/* Samples a block of the vocabulary, then a token in it, as the PyTorch twin does. */

#include "typed.h"

#define BLOCK 256
#define HUGE_SCORE 1e30f

typedef struct {
    Typed logits;
    View settings, results;
    int64_t *tokens;
    const uint32_t *allowed; /* a bit for each token, or NULL */
    long vocabulary;
} Sampling;

/* Fills `scores` with one block's, and returns how many it has. */
INLINE long block_scores(const Sampling *s, long row, long block, float temperature, float *scores) {
    const long count = MIN(BLOCK, s->vocabulary - block * BLOCK);
    const float *logits = reading(s->logits, row, block * BLOCK, count, scores);
#pragma omp simd
    for (long at = 0; at < count; at++) {
        float score = logits[at] / temperature;
        score = score > -HUGE_SCORE ? score : -HUGE_SCORE;
        scores[at] = score < HUGE_SCORE ? score : HUGE_SCORE;
    }
    if (!s->allowed) return count;
    const uint32_t *words = s->allowed + row * PARTS(s->vocabulary, 32) + block * BLOCK / 32;
    for (long first = 0; first < count; first += 32) {
        const uint32_t word = words[first / 32];
#pragma omp simd
        for (uint32_t bit = 0; bit < 32; bit++) scores[first + bit] = word >> bit & 1 ? scores[first + bit] : -2 * HUGE_SCORE;
    }
    return count;
}

/* The first place whose running sum reaches that share of all. */
static long reached(const float *weights, long count, float share) {
    double total = 0, sum = 0;
    for (long at = 0; at < count; at++) total += weights[at];
    for (long at = 0; at < count; at++)
        if ((sum += weights[at]) >= share * total && weights[at] > 0) return at;
    return 0;
}

static void sample_row(const void *job, long row) {
    const Sampling *s = job;
    const float *settings = from(s->settings, row, 0).at, temperature = settings[0] > 0 ? settings[0] : 1;
    const long blocks = PARTS(s->vocabulary, BLOCK);
    float scores[BLOCK] ALIGNED, weights[BLOCK] ALIGNED, sums[blocks], top = -2 * HUGE_SCORE;
    double total = 0, weighted = 0;
    long chosen = 0, within = 0;
    for (long block = 0; block < blocks; block++) {
        float higher = top;
        long count = block_scores(s, row, block, temperature, scores);
#pragma omp simd reduction(max : higher)
        for (long at = 0; at < count; at++) higher = scores[at] > higher ? scores[at] : higher;
        if (higher > top) top = higher, chosen = block;
    }
    for (long block = 0; block < blocks; block++) {
        float sum = 0, product = 0;
        long count = block_scores(s, row, block, temperature, scores);
#pragma omp simd reduction(+ : sum, product)
        for (long at = 0; at < count; at++) {
            float weight = exponential(scores[at] - top);
            sum += weight, product += weight * (scores[at] - top);
        }
        sums[block] = sum, total += sum, weighted += product;
    }
    if (settings[0] > 0) chosen = reached(sums, blocks, settings[1]);
    long count = block_scores(s, row, chosen, temperature, scores);
    if (settings[0] > 0) {
        for (long at = 0; at < count; at++) weights[at] = exponential(scores[at] - top);
        within = reached(weights, count, settings[2]);
    } else
        while (scores[within] < top) within++;
    float *results = from(s->results, row, 0).at;
    results[0] = s->tokens[row] = chosen * BLOCK + within;
    results[1] = scores[within] - top - __builtin_log(total), results[2] = __builtin_log(total) - weighted / total;
}

void sample(Typed logits, View settings, View results, int64_t *tokens, const uint32_t *allowed, long rows, long vocabulary) {
    Sampling s = {logits, settings, results, tokens, allowed, vocabulary};
    in_parallel(sample_row, &s, rows);
}
