/* Antialiased resizing of bytes, with the weights and the rounding that fast_image_resize's
   results have. Only the AVX2 build has it.

   Mixing rows suits vectors, and mixing columns does not. So a strip of mixed rows is transposed,
   mixed in the same way again, and transposed back. */

#include <stdlib.h>

#include "kernel.h"

#ifdef __AVX2__
#include <immintrin.h>

enum { STRIP = 32, MOST_PRECISION = 21 };

/* The old rows that a new one mixes. */
typedef struct {
    int first, count;
} Span;

/* Each new row has room for `most` weights, which is even. They add up to 1 << precision. */
typedef struct {
    Span *spans;
    int16_t *weights;
    int most, precision;
} Filter;

/* A triangle for a radius of 1, and the Catmull-Rom spline for 2. */
INLINE double weight_at(double x, int radius) {
    x = __builtin_fabs(x);
    if (radius == 1) return 1 - x;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;
}

INLINE int rounded(double value) { return (int)(value + __builtin_copysign(0.5, value)); }

/* The caller frees the spans and the weights, also if this fails. */
static bool plan(Filter *filter, int size, int new_size, int radius) {
    double scale = (double)size / new_size, stretch = MAX(scale, 1), reach = radius * stretch;
    double step = 1 / stretch, largest = 0;
    size_t most = filter->most = ((int)(2 * reach) + 3) & ~1, total = most * new_size;
    filter->spans = malloc(new_size * sizeof *filter->spans);
    filter->weights = malloc(total * sizeof *filter->weights);
    double *shares = filter->spans && filter->weights ? calloc(total, sizeof *shares) : NULL;
    if (!shares) return false;
    for (int at = 0; at < new_size; at++) {
        double centre = (at + 0.5) * scale - 0.5, *own = shares + at * most, sum = 0;
        int first = (int)MAX(0, centre - reach + 1), end = MIN(size, (int)(centre + reach) + 1);
        int count = MIN(end - first, (int)most);
        filter->spans[at] = (Span){first, count};
        for (int n = 0; n < count; n++)
            sum += own[n] = weight_at((first + n - centre) * step, radius);
        double peak = 0;
        for (int n = 0; n < count; n++) own[n] /= sum, peak = MAX(peak, own[n]);
        largest = MAX(largest, peak);
    }
    int precision = 1;
    while (precision < MOST_PRECISION && rounded(largest * (2 << precision)) <= INT16_MAX)
        precision++;
    filter->precision = precision;
    for (size_t n = 0; n < total; n++)
        filter->weights[n] = (int16_t)rounded(shares[n] * (1 << precision));
    free(shares);
    return true;
}

INLINE void add_rows(__m256i *sums, const uint8_t *upper, const uint8_t *lower,
                     const int16_t *weights) {
    __m256i a = _mm256_loadu_si256((const void *)upper);
    __m256i b = _mm256_loadu_si256((const void *)lower);
    __m256i pairs[] = {_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)}, zero = {0};
    int32_t both;
    memcpy(&both, weights, sizeof both);
    UNROLLED_FOR (int n = 0; n < 4; n++) {
        __m256i words = n % 2 ? _mm256_unpackhi_epi8(pairs[n / 2], zero)
                              : _mm256_unpacklo_epi8(pairs[n / 2], zero);
        sums[n] = _mm256_add_epi32(sums[n], _mm256_madd_epi16(words, _mm256_set1_epi32(both)));
    }
}

/* Makes new row number `at`. It has at least STRIP bytes, so its last vector can overlap. */
INLINE void mix(const uint8_t *rows, ptrdiff_t stride, int bytes, const Filter *filter, int at,
                uint8_t *mixed) {
    Span span = filter->spans[at];
    const int16_t *weights = filter->weights + (size_t)at * filter->most;
    __m256i half = _mm256_set1_epi32(1 << (filter->precision - 1));
    __m256i shift = _mm256_set1_epi32(filter->precision);
    for (int next = 0; next < bytes; next += STRIP) {
        int x = MIN(next, bytes - STRIP), n = 0;
        const uint8_t *first = rows + span.first * stride + x;
        __m256i sums[] = {half, half, half, half};
        for (; n + 1 < span.count; n += 2)
            add_rows(sums, first + n * stride, first + (n + 1) * stride, weights + n);
        if (n < span.count) add_rows(sums, first + n * stride, first + n * stride, weights + n);
        UNROLLED_FOR (int k = 0; k < 4; k++) sums[k] = _mm256_srav_epi32(sums[k], shift);
        _mm256_storeu_si256((void *)(mixed + x),
                            _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]),
                                                _mm256_packs_epi32(sums[2], sums[3])));
    }
}

/* Transposes STRIP rows of STRIP bytes, 8 columns at a time so that the registers suffice. */
static void transpose(const uint8_t *from, size_t from_stride, uint8_t *to, size_t to_stride) {
    for (int x = 0; x < STRIP; x += 16)
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            __m256i rows[8], zipped[8];
            UNROLLED_FOR (int n = 0; n < 8; n++) {
                const uint8_t *at = from + n * from_stride + x;
                __m256i a = _mm256_loadu2_m128i((const void *)(at + 16 * from_stride),
                                                (const void *)at);
                __m256i b = _mm256_loadu2_m128i((const void *)(at + 24 * from_stride),
                                                (const void *)(at + 8 * from_stride));
                rows[n] = half ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b);
            }
            UNROLLED_FOR (int round = 0; round < 3; round++) {
                UNROLLED_FOR (int n = 0; n < 8; n++)
                    zipped[n] = n % 2 ? _mm256_unpackhi_epi8(rows[n / 2], rows[n / 2 + 4])
                                      : _mm256_unpacklo_epi8(rows[n / 2], rows[n / 2 + 4]);
                UNROLLED_FOR (int n = 0; n < 8; n++) rows[n] = zipped[n];
            }
            UNROLLED_FOR (int n = 0; n < 8; n++)
                _mm256_storeu_si256((void *)(to + (x + 8 * half + n) * to_stride), rows[n]);
        }
}

/* The rows of `image` lie `stride` bytes apart, and those of `resized` have no gaps. It declines
   a very narrow image. */
PUBLIC bool resize_antialiased(const uint8_t *image, ptrdiff_t stride, int height, int width,
                               int channels, uint8_t *resized, int new_height, int new_width,
                               int radius) {
    if (channels < 1 || channels > 4 || MIN(MIN(height, width), MIN(new_height, new_width)) < 1 ||
        MAX(MAX(height, width), MAX(new_height, new_width)) > 65535 || width * channels < STRIP ||
        radius < 1 || radius > 2)
        return false;
    int bytes = width * channels, new_bytes = new_width * channels, column = channels * STRIP;
    size_t pitch = (MAX(bytes, new_bytes) / STRIP + 1) * STRIP;
    /* The strip holds the mixed rows, and then the mixed columns. */
    uint8_t *strip = aligned_alloc(64, 2 * STRIP * pitch);
    if (!strip) return false;
    uint8_t *turned = (uint8_t *)memset(strip, 0, STRIP * pitch) + STRIP * pitch;
    Filter down = {0}, across = {0};
    bool suits = plan(&down, height, new_height, radius) && plan(&across, width, new_width, radius);
    for (int top = 0; suits && top < new_height; top += STRIP) {
        int rows = MIN(STRIP, new_height - top);
        for (int y = 0; y < rows; y++) mix(image, stride, bytes, &down, top + y, strip + y * pitch);
        for (int x = 0; x < bytes; x += STRIP)
            transpose(strip + x, pitch, turned + x * STRIP, STRIP);
        for (int x = 0; x < new_width; x++)
            mix(turned, column, column, &across, x, strip + x * column);
        for (int x = 0; x < new_bytes; x += STRIP)
            transpose(strip + x * STRIP, STRIP, turned + x, pitch);
        for (int y = 0; y < rows; y++, resized += new_bytes)
            memcpy(resized, turned + y * pitch, new_bytes);
    }
    free(down.spans), free(down.weights), free(across.spans), free(across.weights), free(strip);
    return suits;
}
#endif
