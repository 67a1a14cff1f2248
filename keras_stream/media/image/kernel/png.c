/* Inflated PNG rows to pixels. Section numbers refer to the PNG standard, second edition.

   A filter predicts each byte from the pixels to its left and above, so one row cannot be
   vectorised. Instead a vector holds one byte from each of many rows, and each row runs a pixel
   behind the row above. All neighbours are then results of the step for the pixel before. */

#include <stdlib.h>

#include "kernel.h"

#ifdef __AVX2__
#include <immintrin.h>
enum { BAND = 32 }; /* Rows that are unfiltered at once. */
#else
enum { BAND = 16 };
#endif

enum { NONE, SUB, UP, AVERAGE, PAETH };
enum { TILE = 16, LARGEST_PIXEL = 8, LARGEST_WIDTH = 65535 };

typedef uint8_t Bytes __attribute__((vector_size(BAND)));

#ifdef __AVX2__
#define AVX(operation, a, b) (Bytes) _mm256_##operation((__m256i)(a), (__m256i)(b))

INLINE Bytes smaller(Bytes a, Bytes b) { return AVX(min_epu8, a, b); }
INLINE Bytes larger(Bytes a, Bytes b) { return AVX(max_epu8, a, b); }
INLINE Bytes excess(Bytes a, Bytes b) { return AVX(subs_epu8, a, b); }

INLINE Bytes choose(Bytes mask, Bytes yes, Bytes no) {
    return (Bytes)_mm256_blendv_epi8((__m256i)no, (__m256i)yes, (__m256i)mask);
}

INLINE Bytes zip(Bytes a, Bytes b, int half) {
    return half ? AVX(unpackhi_epi8, a, b) : AVX(unpacklo_epi8, a, b);
}

/* Each row gets the byte of the row above it. */
INLINE Bytes moved_down(Bytes a, uint8_t first) {
    __m256i before = _mm256_inserti128_si256(_mm256_set1_epi8((char)first),
                                             _mm256_castsi256_si128((__m256i)a), 1);
    return (Bytes)_mm256_alignr_epi8((__m256i)a, before, 15);
}

INLINE Bytes load_rows(const uint8_t *at, size_t stride) {
    return (Bytes)_mm256_loadu2_m128i((const void *)(at + TILE * stride), (const void *)at);
}

INLINE void store_rows(uint8_t *at, size_t stride, Bytes a) {
    _mm256_storeu2_m128i((void *)(at + TILE * stride), (void *)at, (__m256i)a);
}

#else /* The same in portable C. */

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Bytes){__VA_ARGS__})
#endif

INLINE Bytes choose(Bytes mask, Bytes yes, Bytes no) { return (yes & mask) | (no & ~mask); }
INLINE Bytes smaller(Bytes a, Bytes b) { return choose((Bytes)(a < b), a, b); }
INLINE Bytes larger(Bytes a, Bytes b) { return choose((Bytes)(a < b), b, a); }
INLINE Bytes excess(Bytes a, Bytes b) { return (a - b) & (Bytes)(a > b); }

INLINE Bytes zip(Bytes a, Bytes b, int half) {
    return half ? SHUFFLE(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)
                : SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}

INLINE Bytes moved_down(Bytes a, uint8_t first) {
    Bytes before = (Bytes){0} + first;
    return SHUFFLE(before, a, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30);
}

INLINE Bytes load_rows(const uint8_t *at, size_t stride) {
    Bytes a;
    (void)stride, memcpy(&a, at, sizeof a);
    return a;
}

INLINE void store_rows(uint8_t *at, size_t stride, Bytes a) {
    (void)stride, memcpy(at, &a, sizeof a);
}
#endif

INLINE void transpose(Bytes *tile) {
    UNROLLED_FOR (int round = 0; round < 4; round++) {
        Bytes mixed[TILE];
        UNROLLED_FOR (int n = 0; n < TILE; n++)
            mixed[n] = zip(tile[n / 2], tile[n / 2 + TILE / 2], n % 2);
        UNROLLED_FOR (int n = 0; n < TILE; n++) tile[n] = mixed[n];
    }
}

/* The Paeth predictor (9.4), in 8 bits. It is the corner if that lies in the middle third
   between the other two, and else the one of them that is further from the corner. */
INLINE Bytes paeth(Bytes left, Bytes up, Bytes corner) {
    Bytes low = smaller(left, up), high = larger(left, up);
    Bytes over = excess(high, corner), under = excess(corner, low);
    Bytes is_low = (Bytes)(excess(over, excess(under, over)) == 0);
    Bytes is_high = (Bytes)(excess(under, excess(over, under)) == 0);
    return choose(is_high, high, choose(is_low, low, corner));
}

/* Rows that lie `stride` apart, each with one more pixel of zeros before it than the last. */
typedef struct {
    uint8_t *rows, *above;
    size_t stride, length, pixel_bytes;
} Band;

/* With zeros for the neighbours that they ignore, None, Sub and Up are cases of Paeth. */
static void unfilter(Band band, Bytes filters) {
    Bytes is_paeth = (Bytes)(filters == PAETH), is_average = (Bytes)(filters == AVERAGE);
    Bytes uses_left = is_paeth | (Bytes)(filters == SUB);
    Bytes uses_up = is_paeth | (Bytes)(filters == UP);
    /* Each starts with the end of the tile before. */
    Bytes results[LARGEST_PIXEL + TILE] = {{0}}, ups[LARGEST_PIXEL + TILE] = {{0}};
    for (size_t x = 0; x < band.length; x += TILE) {
        Bytes tile[TILE];
        UNROLLED_FOR (int n = 0; n < TILE; n++)
            tile[n] = load_rows(band.rows + n * band.stride + x, band.stride);
        transpose(tile);
        for (size_t n = 0, at = LARGEST_PIXEL; n < TILE; n++, at++) {
            Bytes left = results[at - band.pixel_bytes], corner = ups[at - band.pixel_bytes];
            Bytes up = ups[at] = moved_down(left, band.above[x + n]);
            Bytes mean = (left & up) + ((left ^ up) >> 1);
            Bytes nearest = paeth(left & uses_left, up & uses_up, corner & is_paeth);
            results[at] = tile[n] += nearest | (mean & is_average);
        }
        UNROLLED_FOR (int n = 0; n < LARGEST_PIXEL; n++)
            results[n] = results[TILE + n], ups[n] = ups[TILE + n];
        transpose(tile);
        UNROLLED_FOR (int n = 0; n < TILE; n++)
            store_rows(band.rows + n * band.stride + x, band.stride, tile[n]);
    }
}

INLINE void unpack(const uint8_t *restrict row, uint8_t *restrict to, size_t count,
                   const int bits) {
    const int in_byte = 8 / bits, mask = (1 << bits) - 1;
    for (size_t at = 0; at < count / in_byte; at++)
        UNROLLED_FOR (int n = 0; n < in_byte; n++)
            to[at * in_byte + n] = (uint8_t)(row[at] >> (8 - bits - n * bits) & mask);
    for (size_t n = count - count % in_byte; n < count; n++)
        to[n] = (uint8_t)(row[n / in_byte] >> (8 - bits - n % in_byte * bits) & mask);
}

/* Gives each sample a byte of its own, or two in the machine's order (7.2). */
static void copy_samples(const uint8_t *restrict row, uint8_t *restrict to, size_t count,
                         int bits) {
    switch (bits) {
    case 1: unpack(row, to, count, 1); break;
    case 2: unpack(row, to, count, 2); break;
    case 4: unpack(row, to, count, 4); break;
    case 8: memcpy(to, row, count); break;
    default:
        for (size_t n = 0; n < count; n++) to[2 * n] = row[2 * n + 1], to[2 * n + 1] = row[2 * n];
    }
}

/* Undoes the filters of `size` bytes of rows, and writes height x width x channels samples. */
PUBLIC bool unfilter_png(const uint8_t *filtered, size_t size, uint8_t *samples, int height,
                         int width, int channels, int bits) {
    if (height < 1 || width < 1 || width > LARGEST_WIDTH || channels < 1 || channels > 4 ||
        bits < 1 || bits > 16 || bits & (bits - 1))
        return false;
    size_t count = (size_t)width * channels, row_bytes = (count * bits + 7) / 8;
    if (size != (row_bytes + 1) * height) return false;
    Band band = {.pixel_bytes = MAX(1, channels * bits / 8)};
    /* An odd number of cache lines, so that the rows do not compete for the same few. */
    band.stride = (row_bytes + BAND * band.pixel_bytes + 63) / 64 * 64 | 64;
    if (!(band.rows = calloc(BAND + 1, band.stride))) return false;
    band.above = band.rows + BAND * band.stride;
    size_t skewed_stride = band.stride + band.pixel_bytes;
    bool is_valid = true;
    for (int left = height; left > 0 && is_valid; left -= BAND) {
        int rows = MIN(BAND, left);
        Bytes filters = {0};
        for (int n = 0; n < rows; n++, filtered += row_bytes + 1) {
            is_valid &= (filters[n] = filtered[0]) <= PAETH;
            memcpy(band.rows + n * skewed_stride, filtered + 1, row_bytes);
        }
        band.length = row_bytes + (rows - 1) * band.pixel_bytes;
        unfilter(band, filters);
        for (int n = 0; n < rows; n++, samples += bits == 16 ? 2 * count : count)
            copy_samples(band.rows + n * skewed_stride, samples, count, bits);
        memcpy(band.above, band.rows + (rows - 1) * skewed_stride, row_bytes);
    }
    free(band.rows);
    return is_valid;
}

/* Gives `count` indices their colours of 3 or 4 channels. The palette has 256 times 4 bytes. */
PUBLIC void apply_palette(const uint8_t *indices, size_t count, const uint8_t *palette,
                          uint8_t *pixels, int channels) {
    if (!count) return;
    for (size_t n = 0; n < count - 1; n++, pixels += channels)
        memcpy(pixels, palette + 4 * indices[n], 4);
    memcpy(pixels, palette + 4 * indices[count - 1], channels);
}
