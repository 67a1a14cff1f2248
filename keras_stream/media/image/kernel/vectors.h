/* The few vector operations that C has no operator for: with AVX2, and in portable C.

   A vector is made of groups of 8 words. Nothing but loads and stores crosses between groups. */

#ifdef __AVX2__
#include <immintrin.h>
enum { WIDTH = 16 };
#else
enum { WIDTH = 8 };
#endif

typedef int16_t Words __attribute__((vector_size(2 * WIDTH)));
typedef uint16_t Unsigned __attribute__((vector_size(2 * WIDTH)));
typedef int32_t Longs __attribute__((vector_size(2 * WIDTH))); /* For half of the words. */

#ifdef __AVX2__
#define AVX(operation, a, b) _mm256_##operation((__m256i)(a), (__m256i)(b))

/* The first or second half of each group of `a` and `b`, word by word in turn. */
INLINE Words zip(Words a, Words b, int half) {
    return (Words)(half ? AVX(unpackhi_epi16, a, b) : AVX(unpacklo_epi16, a, b));
}

/* a * weight_a + b * weight_b, for half of the words. */
INLINE Longs dot(Words a, Words b, int half, int16_t weight_a, int16_t weight_b) {
    return (Longs)AVX(madd_epi16, zip(a, b, half),
                      _mm256_set1_epi32(weight_b * 65536 + (uint16_t)weight_a));
}

/* Joins the two halves that `dot` gives. The values must fit. */
INLINE Words narrow(Longs first, Longs second) { return (Words)AVX(packs_epi32, first, second); }

/* a * weight / 32768, rounded. */
INLINE Words scale(Words a, int16_t weight) {
    return (Words)AVX(mulhrs_epi16, a, _mm256_set1_epi16(weight));
}

/* total + |a|, or the largest number if that is more. */
INLINE Unsigned add_magnitude(Unsigned total, Words a) {
    return (Unsigned)AVX(adds_epu16, total, _mm256_abs_epi16((__m256i)a));
}

/* Both clamped to bytes, in turn. */
INLINE Words byte_pairs(Words even, Words odd) {
    __m128i order = _mm_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15);
    return (Words)AVX(shuffle_epi8, AVX(packus_epi16, even, odd),
                      _mm256_broadcastsi128_si256(order));
}

INLINE Words widen_bytes(const uint8_t *at) {
    return (Words)_mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)at));
}

/* Groups lie `distance` elements apart. */
INLINE Words load_groups(const int16_t *at, size_t distance) {
    return (Words)_mm256_loadu2_m128i((const void *)(at + distance), (const void *)at);
}

INLINE void store_groups(uint8_t *at, size_t distance, Words a) {
    _mm256_storeu2_m128i((void *)(at + distance), (void *)at, (__m256i)a);
}

/* Writes 2 * WIDTH pixels, from the even and the odd ones of each colour. */
INLINE void store_pixels(uint8_t *at, Words colours[3][2]) {
    UNROLLED_FOR (int third = 0; third < 3; third++) {
        __m256i mixed = _mm256_setzero_si256();
        UNROLLED_FOR (int colour = 0; colour < 3; colour++) {
#define PICK(n)                                                                                    \
    (char)((16 * third + n) % 3 != colour ? -1                                                     \
                                          : (16 * third + n) / 6 + (16 * third + n) / 3 % 2 * 8)
#define FOUR(n) PICK(n), PICK(n + 1), PICK(n + 2), PICK(n + 3)
            __m256i order = _mm256_setr_epi8(FOUR(0), FOUR(4), FOUR(8), FOUR(12), FOUR(0), FOUR(4),
                                             FOUR(8), FOUR(12));
            mixed |=
                AVX(shuffle_epi8, AVX(packus_epi16, colours[colour][0], colours[colour][1]), order);
        }
        store_groups(at + 16 * third, 48, (Words)mixed);
    }
}

#else /* The same in portable C, which compilers turn into NEON on ARM. */

INLINE Words zip(Words a, Words b, int half) {
    return half ? (Words){a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]}
                : (Words){a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
}

typedef uint32_t Bits __attribute__((vector_size(2 * WIDTH)));

INLINE Longs widen(Words a, int half) { return (Longs)((Bits)a << (half ? 0 : 16)) >> 16; }

INLINE Longs dot(Words a, Words b, int half, int16_t weight_a, int16_t weight_b) {
    return widen(a, half) * weight_a + widen(b, half) * weight_b;
}

INLINE Words narrow(Longs first, Longs second) {
    return (Words)(((Bits)first & 0xFFFF) | (Bits)second << 16);
}

INLINE Words scale(Words a, int16_t weight) {
    return narrow((widen(a, 0) * weight + 16384) >> 15, (widen(a, 1) * weight + 16384) >> 15);
}

INLINE Unsigned add_magnitude(Unsigned total, Words a) {
    Unsigned sign = (Unsigned)(a >> 15), sum = total + (((Unsigned)a ^ sign) - sign);
    return sum | (Unsigned)(sum < total);
}

INLINE Unsigned clamped(Words a) { return (Unsigned)((a & (a > 0)) | (a > 255)) & 255; }

INLINE Words byte_pairs(Words even, Words odd) {
    return (Words)(clamped(even) | clamped(odd) << 8);
}

INLINE Words widen_bytes(const uint8_t *at) {
    uint8_t bytes __attribute__((vector_size(WIDTH)));
    memcpy(&bytes, at, WIDTH);
    return __builtin_convertvector(bytes, Words);
}

INLINE Words load_groups(const int16_t *at, size_t distance) {
    Words a;
    (void)distance, memcpy(&a, at, sizeof a);
    return a;
}

INLINE void store_groups(uint8_t *at, size_t distance, Words a) {
    (void)distance, memcpy(at, &a, sizeof a);
}

INLINE void store_pixels(uint8_t *restrict at, Words colours[3][2]) {
    uint8_t bytes[3][2 * WIDTH];
    UNROLLED_FOR (int n = 0; n < 3; n++)
        store_groups(bytes[n], 0, byte_pairs(colours[n][0], colours[n][1]));
    _Pragma("GCC unroll 1") for (int x = 0; x < 2 * WIDTH; x++) at[3 * x] = bytes[0][x],
                                                                       at[3 * x + 1] = bytes[1][x],
                                                                       at[3 * x + 2] = bytes[2][x];
}
#endif
