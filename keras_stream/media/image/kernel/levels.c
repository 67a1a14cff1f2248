/* Histograms and tables for the bytes of an image, whose channels need not be split for them. */

#include "kernel.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

enum { LEVELS = 256, COPIES = 4 };

/* Counts the levels of each of three channels, in fewer than 2 ** 32 pixels. Neighbours often have
   the same level, so they go to separate counters, which need not wait for each other. */
PUBLIC void count_levels(const uint8_t *pixels, size_t count, int64_t counts[3][LEVELS]) {
    uint32_t copies[3 * COPIES][LEVELS + 16] = {0}; /* The gap spreads them over the cache. */
    size_t at = 0;
    for (; at + 3 * COPIES <= 3 * count; at += 3 * COPIES)
        UNROLLED_FOR (int n = 0; n < 3 * COPIES; n++) copies[n][pixels[at + n]]++;
    for (; at < 3 * count; at++) copies[at % 3][pixels[at]]++;
    memset(counts, 0, 3 * sizeof *counts);
    for (int n = 0; n < 3 * COPIES; n++)
        for (int level = 0; level < LEVELS; level++) counts[n % 3][level] += copies[n][level];
}

/* Replaces each byte of `count` pixels by its entry in the table of its channel. */
PUBLIC void look_up_colours(const uint8_t *pixels, size_t count, const uint8_t tables[3][LEVELS],
                            uint8_t *changed) {
    size_t at = 0;
    for (; at + 12 <= 3 * count; at += 12)
        UNROLLED_FOR (int n = 0; n < 12; n++) changed[at + n] = tables[n % 3][pixels[at + n]];
    for (; at < 3 * count; at++) changed[at] = tables[at % 3][pixels[at]];
}

#ifdef __AVX2__
/* The same with one table for all bytes. A shuffle looks up 16 entries, and gives 0 for a negative
   index. So each sixteenth of the table is stored as its difference from the one before it. */
PUBLIC void look_up_bytes(const uint8_t *bytes, size_t count, const uint8_t table[LEVELS],
                          uint8_t *changed) {
    __m256i parts[16], differences[16];
    for (int n = 0; n < 16; n++) {
        parts[n] = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)(table + 16 * n)));
        differences[n] = n % 8 ? _mm256_xor_si256(parts[n], parts[n - 1]) : parts[n];
    }
    size_t at = 0;
    for (; at + 32 <= count; at += 32) {
        __m256i levels = _mm256_loadu_si256((const void *)(bytes + at));
        __m256i index = levels & _mm256_set1_epi8(127), low = {0}, high = {0};
        UNROLLED_FOR (int n = 0; n < 8; n++) {
            low ^= _mm256_shuffle_epi8(differences[n], index);
            high ^= _mm256_shuffle_epi8(differences[n + 8], index);
            index = _mm256_subs_epi8(index, _mm256_set1_epi8(16));
        }
        _mm256_storeu_si256((void *)(changed + at), _mm256_blendv_epi8(low, high, levels));
    }
    for (; at < count; at++) changed[at] = table[bytes[at]];
}
#endif
