/* Bilinear resizing of bytes, with the weights and the rounding that OpenCV's results have.
   Only the AVX2 build has it, because OpenCV rounds in other ways on ARM. */

#include <stdlib.h>

#include "kernel.h"

#ifdef __AVX2__
#include <immintrin.h>

enum { ONE = 2048, REACH = 16, STEP = 16 };

/* The two pixels that a new one lies between, and their weights. */
typedef struct {
    int first, second;
    int16_t weights[2];
} Taps;

/* How to get 16 values of a row. Each four of them come from one load of REACH bytes. */
typedef struct {
    uint8_t picks[4][4][4];
    int16_t weights[4][4][2];
    size_t starts[4];
} Step;

static Taps taps_for(int at, double scale, int size, bool is_column) {
    float position = (float)((at + 0.5) * scale - 0.5);
    int before = (int)position - (position < 0);
    float share = position - (float)before;
    if (is_column && (before < 0 || before >= size - 1)) share = 0;
    return (Taps){MAX(0, MIN(before, size - 1)),
                  MIN(before + 1, size - 1),
                  {(int16_t)_mm_cvtss_si32(_mm_set_ss((1 - share) * ONE)),
                   (int16_t)_mm_cvtss_si32(_mm_set_ss(share * ONE))}};
}

/* Fails if four values lie too far apart. Values past the end of the row repeat its last pixel. */
static bool plan(Step *steps, int count, int width, int new_width, int channels) {
    double scale = 1 / ((double)new_width / width);
    Taps taps = taps_for(0, scale, width, true);
    for (int four = 0, x = 0, channel = 0; four < 4 * count; four++) {
        Step *step = &steps[four / 4];
        int part = four % 2 * 2 + four / 2 % 2; /* Packing puts them back in order. */
        int start = width * channels - REACH, places[4][2];
        for (int n = 0; n < 4; n++) {
            places[n][0] = taps.first * channels + channel;
            places[n][1] = taps.second * channels + channel;
            start = MIN(start, places[n][0]);
            memcpy(step->weights[part][n], taps.weights, sizeof taps.weights);
            if (++channel < channels) continue;
            channel = 0;
            if (++x < new_width) taps = taps_for(x, scale, width, true);
        }
        step->starts[part] = start;
        for (int n = 0; n < 4; n++) {
            if (places[n][1] - start >= REACH) return false;
            uint8_t words[] = {places[n][0] - start, 0x80, places[n][1] - start, 0x80};
            memcpy(step->picks[part][n], words, sizeof words);
        }
    }
    return true;
}

INLINE __m256i blend_columns(const uint8_t *row, const Step *step) {
    __m256i halves[2];
    UNROLLED_FOR (int n = 0; n < 2; n++) {
        __m256i bytes = _mm256_loadu2_m128i((const void *)(row + step->starts[2 * n + 1]),
                                            (const void *)(row + step->starts[2 * n]));
        __m256i picks = _mm256_loadu_si256((const void *)step->picks[2 * n]);
        __m256i weights = _mm256_loadu_si256((const void *)step->weights[2 * n]);
        halves[n] =
            _mm256_srli_epi32(_mm256_madd_epi16(_mm256_shuffle_epi8(bytes, picks), weights), 4);
    }
    return _mm256_packs_epi32(halves[0], halves[1]);
}

INLINE __m128i blend(const uint8_t *upper, const uint8_t *lower, const Step *step, Taps taps) {
    __m256i sum = _mm256_add_epi16(
        _mm256_mulhi_epi16(blend_columns(upper, step), _mm256_set1_epi16(taps.weights[0])),
        _mm256_mulhi_epi16(blend_columns(lower, step), _mm256_set1_epi16(taps.weights[1])));
    __m256i words = _mm256_mulhrs_epi16(sum, _mm256_set1_epi16(1 << 13)); /* A rounded quarter. */
    return _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}

/* The rows of `image` lie `stride` bytes apart, and those of `resized` have no gaps. It declines
   a very narrow image, and one that shrinks to less than about a quarter of its width. */
PUBLIC bool resize_bilinear(const uint8_t *image, ptrdiff_t stride, int height, int width,
                            int channels, uint8_t *resized, int new_height, int new_width) {
    if (channels < 1 || channels > 4 || MIN(MIN(height, width), MIN(new_height, new_width)) < 1 ||
        MAX(MAX(height, width), MAX(new_height, new_width)) > 65535 || width * channels < REACH)
        return false;
    int whole = new_width * channels / STEP, rest = new_width * channels % STEP;
    Step *steps = aligned_alloc(32, (whole + 1) * sizeof *steps);
    bool suits = steps && plan(steps, whole + (rest > 0), width, new_width, channels);
    double scale = 1 / ((double)new_height / height);
    for (int y = 0; suits && y < new_height; y++, resized += rest) {
        Taps taps = taps_for(y, scale, height, false);
        const uint8_t *upper = image + taps.first * stride, *lower = image + taps.second * stride;
        /* A photo is too large for the nearest caches, so the next rows are asked for early. */
        Taps next = taps_for(MIN(y + 2, new_height - 1), scale, height, false);
        const uint8_t *next_upper = image + next.first * stride,
                      *next_lower = image + next.second * stride;
        for (int n = 0; n < whole; n++, resized += STEP) {
            __builtin_prefetch(next_upper + steps[n].starts[0]);
            __builtin_prefetch(next_lower + steps[n].starts[0]);
            _mm_storeu_si128((void *)resized, blend(upper, lower, &steps[n], taps));
        }
        if (rest) {
            __m128i last = blend(upper, lower, &steps[whole], taps);
            memcpy(resized, &last, rest);
        }
    }
    free(steps);
    return suits;
}
#endif
