/* Decodes sequential 8-bit JPEGs, several at a time on one core. docs/kernel.md explains how.
   The files for PNG, resizing and levels stand alone, and take only the macros from here.

   Whatever is unusual or damaged is declined, and the caller then asks libjpeg-turbo.
   Section numbers refer to the JPEG standard, ITU-T T.81. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __SIZEOF_POINTER__ != 8
#error "The kernel needs a little-endian machine with 64 bits."
#endif

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLLED_FOR(...) _Pragma("clang loop unroll(full)") for (__VA_ARGS__)
#else
#define UNROLLED_FOR(...) _Pragma("GCC unroll 16") for (__VA_ARGS__)
#endif
#define PUBLIC __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum {
    LANES = 4,       /* Files that are decoded at once. */
    CHUNK_MCUS = 16, /* What a lane decodes before its coefficients become pixels. */
    CHUNK_BLOCKS = 6 * CHUNK_MCUS,
    /* Each block has a record of this many places. The last 64 hold its coefficients in zigzag
       order, and the others stand for states of the Huffman decoder. */
    RECORD = 256,
    FIRST_COEFFICIENT = RECORD - 64,
    LANE_RECORDS = CHUNK_BLOCKS + 2, /* With one before the first block and one after the last. */
    LOOKUP_BITS = 10,
    LOOKUP_SIZE = 1 << LOOKUP_BITS,
    SLOTS = 3 * LANES, /* Sets of lookup tables. One more stays empty, to stop a lane. */
};

/* A Huffman table as the file gives it (B.2.4.2). */
typedef struct {
    uint8_t counts[16], symbols[256];
} Code;

typedef struct {
    Code dc, ac;
} Codes;

typedef struct {
    int across, down; /* Blocks in an MCU. */
    int16_t quantisers[64];
    Codes codes;
} Component;

typedef struct {
    int height, width, components, restart_interval;
    Component component[3];
    const uint8_t *scan;
} Header;

/* What the next few bits mean: one symbol, or a short one and the one after it. */
typedef struct {
    uint8_t bits; /* All that are used up. With 0, the lane stops. */
    uint8_t first_advance;
    int8_t first_value;
    int8_t advance;
    uint8_t end_of_block; /* 63 or 0. */
    uint8_t known_bits;   /* How many bits decide this entry. */
    uint16_t bias;        /* The used bits plus this are the last symbol's value. */
} Entry;

enum { SLOT_BYTES = LOOKUP_SIZE * sizeof(Entry) };
enum { DC, AC, LAST_AC, LONG_AC, OVERRUN, TABLE_KINDS };

/* Where a lane is in its bits and in its records. */
typedef struct {
    uint64_t bit; /* The address of the next bit: that of its byte, times 8. */
    size_t place; /* The last coefficient that was stored. */
} Cursor;

/* The Huffman decoder's memory. It is all in one piece, so that one register addresses it. */
typedef struct {
    const Entry *table_of_place[RECORD];
    size_t slot_of_record[LANES * LANE_RECORDS]; /* As a multiple of SLOT_BYTES. */
    _Alignas(64) Entry entries[TABLE_KINDS * (SLOTS + 1) * LOOKUP_SIZE];
    _Alignas(64) int16_t coefficients[LANES * LANE_RECORDS * RECORD];
    Codes codes[SLOTS];
    int long_prefix[SLOTS], users[SLOTS], newest_slot;
} Huffman;

/* Two MCU rows of one component's samples, used as a ring. */
typedef struct {
    uint8_t *samples;
    size_t stride;
    int block_size, rows;
} Plane;

/* What the caller wants. Only the window is sure to be written. */
typedef struct {
    uint8_t *pixels;
    int height, width, channels, reduction, top, left, bottom, right;
} Output;

/* A file on its way from coefficients to pixels. */
typedef struct {
    Header header;
    Output output;
    Plane plane[3];
    int blocks, mcu_columns, mcu_rows;
    int first_column, end_column, first_row, end_row; /* The MCUs that the window needs. */
    int rows_done;
} Image;

bool read_header(const uint8_t *data, size_t size, Header *header);

void prepare_huffman(Huffman *huffman);
int take_slot(Huffman *huffman, const Codes *codes);
int advance_lanes(Huffman *huffman, Cursor *const *cursors, int count);
bool decode_rare_symbol(Huffman *huffman, Cursor *cursor);

size_t lay_out(Image *image);
bool transform_chunk(Image *image, const int16_t *records, int row, int column, int count);
void write_rows(Image *image, int mcu_row);
