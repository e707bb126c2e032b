/* One block of a softmax over the vocabulary. Its logits are overwritten with exp(score - top). */

#include "typed.h"

typedef struct {
    Typed logits, weighted;
    const int64_t *targets;
    float *top, *total, *picked;
    long words, width, first_word;
    float scale;
} Running;

static void advance_row(const void *job, long row) {
    const Running r = *(const Running *)job;
    float buffer[r.words] ALIGNED, *scores = reading(r.logits, row, 0, r.words, buffer), top = r.top[row], sum = 0;
    long target = r.targets[row] - r.first_word;
    if (0 <= target && target < r.words) r.picked[row] = r.scale * scores[target];
#pragma omp simd reduction(max : top)
    for (long at = 0; at < r.words; at++) top = r.scale * scores[at] > top ? r.scale * scores[at] : top;
#pragma omp simd reduction(+ : sum)
    for (long at = 0; at < r.words; at++) sum += scores[at] = exponential(r.scale * scores[at] - top);
    write_back(r.logits, row, 0, r.words, scores);
    float decay = exponential(r.top[row] - top), *weighted = (float *)place(r.weighted, row, 0);
    r.total[row] = r.total[row] * decay + sum;
    r.top[row] = top;
    if (decay == 1) return;
#pragma omp simd
    for (long at = 0; at < r.width; at++) weighted[at] *= decay;
}

void advance_softmax(Typed logits, Typed weighted, int64_t *targets, float *top, float *total, float *picked, long tokens,
                     long words, long width, long first_word, double scale) {
    Running r = {logits, weighted, targets, top, total, picked, words, width, first_word, scale};
    for_each_row(advance_row, &r, tokens, words);
}
