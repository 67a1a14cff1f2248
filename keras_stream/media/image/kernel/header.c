/* Reads the segments before the scan (B.2), and accepts only what libjpeg reads in silence. */

#include "kernel.h"

enum {
    SOF0 = 0xC0,
    SOF1,
    DHT = 0xC4,
    SOS = 0xDA,
    DQT,
    DRI = 0xDD,
    APP0 = 0xE0,
    APP14 = 0xEE,
    COM = 0xFE
};
enum { LARGEST_SIDE = 65500 };

/* Where the file defines each table, and its frame. */
typedef struct {
    const uint8_t *quantisers[4], *codes[2][4], *frame;
    bool may_be_rgb;
} Found;

static int two_bytes(const uint8_t *at) { return at[0] << 8 | at[1]; }

static int symbol_count(const uint8_t *counts) {
    int total = 0;
    for (int length = 0; length < 16; length++) total += counts[length];
    return total;
}

static bool find_quantisers(const uint8_t *at, int size, Found *found) {
    while (size > 0) {
        int length = at[0] >> 4 ? 129 : 65;
        if (at[0] & ~0x13 || length > size) return false;
        found->quantisers[at[0] & 3] = at;
        at += length, size -= length;
    }
    return true;
}

static bool find_codes(const uint8_t *at, int size, Found *found) {
    while (size > 0) {
        if (size < 17 || at[0] & ~0x13) return false;
        int length = 17 + symbol_count(at + 1);
        if (length > size || length > 17 + 256) return false;
        found->codes[at[0] >> 4][at[0] & 3] = at + 1;
        at += length, size -= length;
    }
    return true;
}

static bool copy_quantisers(const uint8_t *table, int16_t *quantisers) {
    for (int k = 0; table && k < 64; k++) {
        int value = table[0] >> 4 ? two_bytes(table + 1 + 2 * k) : table[1 + k];
        if (value > INT16_MAX) return false;
        quantisers[k] = (int16_t)value;
    }
    return table;
}

static bool copy_code(const uint8_t *table, int largest_symbol, Code *code) {
    if (!table) return false;
    int total = symbol_count(table), space = 0;
    memset(code, 0, sizeof *code);
    memcpy(code->counts, table, 16);
    memcpy(code->symbols, table + 16, total);
    for (int length = 0; length < 16; length++) space += table[length] << (15 - length);
    for (int n = 0; largest_symbol < 255 && n < total; n++)
        if (code->symbols[n] > largest_symbol) return false;
    return space < 1 << 16; /* No code may be all ones (Annex C). */
}

/* Only one scan with all components, in the frame's order, is taken. */
static bool read_scan(const uint8_t *scan, int size, const Found *found, Header *header) {
    const uint8_t *frame = found->frame;
    int count = header->components = frame[5];
    if (size != 4 + 2 * count || scan[0] != count || memcmp(scan + size - 3, "\0\77\0", 3))
        return false;
    header->height = two_bytes(frame + 1), header->width = two_bytes(frame + 3);
    for (int n = 0; n < count; n++) {
        const uint8_t *declared = frame + 6 + 3 * n, *scanned = scan + 1 + 2 * n;
        Component *component = &header->component[n];
        int sampling = declared[1];
        if (sampling != 0x11 && (n || (sampling != 0x21 && sampling != 0x22))) return false;
        if (count == 1) sampling = 0x11; /* A lone component is not interleaved (A.2.2). */
        component->across = sampling >> 4, component->down = sampling & 15;
        if (scanned[0] != declared[0] || declared[2] > 3 || scanned[1] & ~0x33 ||
            !copy_quantisers(found->quantisers[declared[2]], component->quantisers) ||
            !copy_code(found->codes[0][scanned[1] >> 4], 15, &component->codes.dc) ||
            !copy_code(found->codes[1][scanned[1] & 3], 255, &component->codes.ac))
            return false;
    }
    /* Components with other numbers may be red, green and blue. */
    if (count == 3 && (frame[6] > 1 || frame[9] != frame[6] + 1 || frame[12] != frame[6] + 2))
        return false;
    return MIN(header->height, header->width) > 0 &&
           MAX(header->height, header->width) <= LARGEST_SIDE;
}

static bool read_segment(int marker, const uint8_t *at, int size, Found *found, Header *header) {
    switch (marker) {
    case SOF0:
    case SOF1:
        if (found->frame || size < 6 || at[0] != 8 || (at[5] != 1 && at[5] != 3)) return false;
        found->frame = at;
        return size == 6 + 3 * at[5];
    case DQT: return find_quantisers(at, size, found);
    case DHT: return find_codes(at, size, found);
    case DRI:
        if (size == 2) header->restart_interval = two_bytes(at);
        return size == 2;
    case SOS: header->scan = at + size; return found->frame && read_scan(at, size, found, header);
    case APP0: /* JFIF must have version 1. */
        return size < 14 || memcmp(at, "JFIF", 5) || at[5] == 1;
    case APP14: /* Adobe must say YCbCr, unless the image is grey. */
        if (size >= 12 && !memcmp(at, "Adobe", 5) && at[11] != 1) found->may_be_rgb = true;
        return true;
    default: return marker == COM || marker >> 4 == APP0 >> 4;
    }
}

bool read_header(const uint8_t *data, size_t size, Header *header) {
    Found found = {0};
    header->scan = NULL, header->restart_interval = 0;
    if (size < 2 || two_bytes(data) != 0xFFD8) return false;
    for (size_t at = 2, length; !header->scan; at += 2 + length) {
        if (size - at < 4 || data[at] != 0xFF) return false;
        length = two_bytes(data + at + 2);
        if (length < 2 || length > size - at - 2) return false;
        if (!read_segment(data[at + 1], data + at + 4, (int)length - 2, &found, header))
            return false;
    }
    return header->components == 1 || !found.may_be_rgb;
}
