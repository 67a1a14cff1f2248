/* The lanes, each of which takes one file from its header to its end marker. */

#include <stdlib.h>

#include "kernel.h"

enum {
    RST0 = 0xD0,
    EOI = 0xD9,
    /* A lane is checked only between runs, so it may read this far past its data. */
    SLACK = CHUNK_BLOCKS * 64 * 4 + 16,
    LARGEST_DC = 2047,
};

typedef struct {
    uint8_t *bytes;
    size_t size;
} Buffer;

typedef struct {
    bool busy;
    Image image;
    Cursor cursor;
    size_t first_record;
    int slot[3], prediction[3];
    const uint8_t *unread, *file_end;
    Buffer interval, planes; /* The interval has its data without the stuffed bytes. */
    uint64_t interval_end;
    int marker, restarts, until_restart;
    /* A chunk is some MCUs of one row. A run is a part of it that no restart marker interrupts. */
    int row, column, chunk, run_start, run_end;
} Lane;

typedef struct {
    Huffman huffman;
    Lane lanes[LANES];
} Decoder;

typedef enum { GOES_ON, DONE, DECLINED } Progress;

static bool reserve(Buffer *buffer, size_t size) {
    if (size > buffer->size) {
        free(buffer->bytes);
        buffer->bytes = malloc(size);
        buffer->size = buffer->bytes ? size : 0;
    }
    return buffer->bytes;
}

/* Copies the data up to the next marker, without the zero after each 0xFF (B.1.1.5). */
static bool begin_interval(Lane *lane) {
    uint8_t *to = lane->interval.bytes;
    do {
        const uint8_t *found = memchr(lane->unread, 0xFF, lane->file_end - lane->unread);
        if (!found || found + 1 == lane->file_end) return false;
        memcpy(to, lane->unread, found + 1 - lane->unread);
        to += found + 1 - lane->unread;
        lane->marker = found[1], lane->unread = found + 2;
    } while (!lane->marker);
    lane->cursor.bit = (uint64_t)(uintptr_t)lane->interval.bytes << 3;
    lane->interval_end = (uint64_t)(uintptr_t)(to - 1) << 3;
    lane->until_restart =
        lane->image.header.restart_interval ? lane->image.header.restart_interval : INT32_MAX;
    memset(lane->prediction, 0, sizeof lane->prediction);
    return true;
}

/* The codes must end in the last byte before the marker. */
static bool ends_with(const Lane *lane, int marker) {
    return lane->marker == marker && lane->interval_end - lane->cursor.bit < 8;
}

static int component_of(const Image *image, int block) {
    return MAX(0, block + image->header.components - image->blocks);
}

static size_t record_of(const Lane *lane, int mcu) {
    return lane->first_record + mcu * lane->image.blocks;
}

static void begin_run(Huffman *huffman, Lane *lane) {
    const Image *image = &lane->image;
    if (lane->run_end == lane->chunk) {
        int limit = lane->column < image->first_column ? image->first_column : image->mcu_columns;
        lane->chunk = MIN(CHUNK_MCUS, limit - lane->column), lane->run_end = 0;
    }
    lane->run_start = lane->run_end;
    lane->run_end += MIN(lane->chunk - lane->run_start, lane->until_restart);
    lane->cursor.place = record_of(lane, lane->run_start) * RECORD - 1;
    huffman->slot_of_record[record_of(lane, lane->run_end)] = SLOTS * SLOT_BYTES;
}

/* Each DC coefficient is stored as the difference from the one before it (F.2.1.3.1). */
INLINE void add_to_each(int16_t *dc, int mcus, int *values, const int luma, const int components) {
    for (; mcus; mcus--)
        UNROLLED_FOR (int block = 0; block < luma + components - 1; block++, dc += RECORD)
            *dc = (int16_t)(values[MAX(0, block + 1 - luma)] += *dc);
}

static bool add_predictions(Huffman *huffman, Lane *lane) {
    int16_t *dc =
        &huffman->coefficients[record_of(lane, lane->run_start) * RECORD + FIRST_COEFFICIENT];
    int mcus = lane->run_end - lane->run_start, values[3];
    memcpy(values, lane->prediction, sizeof values);
    switch (lane->image.blocks) { /* With fixed numbers, all stays in registers. */
    case 1: add_to_each(dc, mcus, values, 1, 1); break;
    case 3: add_to_each(dc, mcus, values, 1, 3); break;
    case 4: add_to_each(dc, mcus, values, 2, 3); break;
    default: add_to_each(dc, mcus, values, 4, 3);
    }
    memcpy(lane->prediction, values, sizeof values);
    return MAX(abs(values[0]), MAX(abs(values[1]), abs(values[2]))) <= LARGEST_DC;
}

static void clear_records(Huffman *huffman, const Lane *lane, int count) {
    /* For memset, GCC would use stores of half this size. */
    typedef int16_t Sixteen __attribute__((vector_size(32), may_alias));
    int16_t *first = &huffman->coefficients[lane->first_record * RECORD + FIRST_COEFFICIENT];
    for (int n = 0; n < count; n++)
        UNROLLED_FOR (int k = 0; k < 64; k += 16) *(Sixteen *)&first[n * RECORD + k] = (Sixteen){0};
}

static Progress end_run(Huffman *huffman, Lane *lane) {
    Image *image = &lane->image;
    huffman->slot_of_record[record_of(lane, lane->run_end)] = lane->slot[0] * SLOT_BYTES;
    if (lane->cursor.bit > lane->interval_end || !add_predictions(huffman, lane)) return DECLINED;
    if (lane->run_end == lane->chunk) {
        const int16_t *records = &huffman->coefficients[lane->first_record * RECORD];
        if (!transform_chunk(image, records, lane->row, lane->column, lane->chunk)) return DECLINED;
        clear_records(huffman, lane, lane->chunk * image->blocks);
        if ((lane->column += lane->chunk) == image->mcu_columns) {
            write_rows(image, lane->row);
            lane->column = 0;
            if (++lane->row == image->mcu_rows) return ends_with(lane, EOI) ? DONE : DECLINED;
        }
    }
    if (!(lane->until_restart -= lane->run_end - lane->run_start))
        if (!ends_with(lane, RST0 + lane->restarts++ % 8) || !begin_interval(lane)) return DECLINED;
    begin_run(huffman, lane);
    return GOES_ON;
}

static bool suits(const Output *output, const Header *header) {
    int reduction = output->reduction;
    return (reduction == 1 || reduction == 2 || reduction == 4 || reduction == 8) &&
           output->height == (header->height + reduction - 1) / reduction &&
           output->width == (header->width + reduction - 1) / reduction &&
           (output->channels == 1 || output->channels == header->components) && 0 <= output->top &&
           output->top < output->bottom && output->bottom <= output->height && 0 <= output->left &&
           output->left < output->right && output->right <= output->width;
}

PUBLIC Decoder *open_decoder(void) {
    Decoder *decoder = aligned_alloc(64, (sizeof *decoder + 63) / 64 * 64);
    if (!decoder) return NULL;
    prepare_huffman(&decoder->huffman);
    for (int n = 0; n < LANES; n++)
        decoder->lanes[n] = (Lane){.first_record = n * LANE_RECORDS + 1};
    return decoder;
}

PUBLIC void close_decoder(Decoder *decoder) {
    for (int n = 0; n < LANES; n++)
        free(decoder->lanes[n].interval.bytes), free(decoder->lanes[n].planes.bytes);
    free(decoder);
}

/* Gives the file a free lane and returns its number, or -1 to decline. The caller keeps `data`
   and `pixels` until `finish_file` has returned that number. */
PUBLIC int start_file(Decoder *decoder, const uint8_t *data, size_t size, uint8_t *pixels,
                      int height, int width, int channels, int reduction, int top, int left,
                      int bottom, int right) {
    Lane *lane = decoder->lanes;
    while (lane->busy)
        if (++lane == decoder->lanes + LANES) return -1;
    Image *image = &lane->image;
    image->output = (Output){pixels, height, width, channels, reduction, top, left, bottom, right};
    if (!read_header(data, size, &image->header) || !suits(&image->output, &image->header))
        return -1;
    lane->unread = image->header.scan, lane->file_end = data + size;
    if (!reserve(&lane->planes, lay_out(image)) || !reserve(&lane->interval, size + SLACK) ||
        !begin_interval(lane))
        return -1;
    uint8_t *samples = lane->planes.bytes;
    for (int n = 0; n < channels; n++)
        image->plane[n].samples = samples,
        samples += 2 * image->plane[n].rows * image->plane[n].stride;

    Huffman *huffman = &decoder->huffman;
    for (int n = 0; n < image->header.components; n++)
        lane->slot[n] = take_slot(huffman, &image->header.component[n].codes);
    for (int mcu = 0; mcu < CHUNK_MCUS; mcu++)
        for (int block = 0; block < image->blocks; block++)
            huffman->slot_of_record[record_of(lane, mcu) + block] =
                lane->slot[component_of(image, block)] * SLOT_BYTES;
    clear_records(huffman, lane, CHUNK_MCUS * image->blocks);
    lane->restarts = lane->row = lane->column = lane->chunk = lane->run_end = 0;
    begin_run(huffman, lane);
    lane->busy = true;
    return (int)(lane - decoder->lanes);
}

/* Decodes until a file ends. Returns its lane, plus LANES if it is declined; -1 if there is none.
 */
PUBLIC int finish_file(Decoder *decoder) {
    Huffman *huffman = &decoder->huffman;
    Lane *lanes[LANES];
    Cursor *cursors[LANES];
    int count = 0;
    for (Lane *lane = decoder->lanes; lane < decoder->lanes + LANES; lane++)
        if (lane->busy) lanes[count] = lane, cursors[count++] = &lane->cursor;
    while (count) {
        Lane *lane = lanes[advance_lanes(huffman, cursors, count)];
        Progress progress = lane->cursor.place + 1 == record_of(lane, lane->run_end) * RECORD
                                ? end_run(huffman, lane)
                            : decode_rare_symbol(huffman, &lane->cursor) ? GOES_ON
                                                                         : DECLINED;
        if (progress == GOES_ON) continue;
        lane->busy = false;
        for (int n = 0; n < lane->image.header.components; n++) huffman->users[lane->slot[n]]--;
        return (int)(lane - decoder->lanes) + (progress == DECLINED ? LANES : 0);
    }
    return -1;
}

/* Decodes the files that have this size into the rows of `batch`, and marks those as done.
   The decoder must have no other file. */
PUBLIC void decode_batch(Decoder *decoder, const uint8_t *const *files, const size_t *sizes,
                         int count, uint8_t *batch, int height, int width, int channels,
                         bool *done) {
    size_t row_bytes = (size_t)height * width * channels;
    int row_of_lane[LANES], busy = 0;
    for (int next = 0; next < count || busy;) {
        if (next < count && busy < LANES) {
            int lane = start_file(decoder, files[next], sizes[next], batch + next * row_bytes,
                                  height, width, channels, 1, 0, 0, height, width);
            if (lane >= 0) row_of_lane[lane] = next, busy++;
            next++;
        } else {
            int lane = finish_file(decoder);
            done[row_of_lane[lane % LANES]] = lane < LANES, busy--;
        }
    }
}

/* Rises when a change to these functions would mislead an older caller, or the other way round. */
PUBLIC int interface(void) { return 1; }

/* 2 for the AVX2 build and 1 for the portable one. 0 where libjpeg-turbo would be faster. */
PUBLIC int fastest_build(void) {
#if defined __x86_64__
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") ? 2 : 0;
#elif defined __aarch64__
    return 1;
#else
    return 0;
#endif
}
