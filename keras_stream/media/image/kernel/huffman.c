/* Huffman codes to coefficients (F.2.2), for several files in one loop.

   A lane's place in its records says which table comes next, so the loop has no branch on the
   data. Within a record, the place is that of the coefficient that was stored last:

       255          the block is complete; next comes a DC symbol
       192 to 254   an AC symbol comes next
       128 to 190   the same, 64 places earlier, after the leading ones of a long code
       0 to 15      a run has passed the end of the block, which is damage                  */

#include "kernel.h"

enum {
    LONG_SHIFT = 64,
    MOST_BITS = 57 / 3, /* A load has at least 57 new bits, and serves three steps. */
    LONGEST_FIRST = 4,  /* The advance of the first symbol of two, which must not end its block. */
    NEVER = 255,
};

static Entry *table(Huffman *huffman, int kind, int slot) {
    return huffman->entries + (kind * (SLOTS + 1) + slot) * LOOKUP_SIZE;
}

void prepare_huffman(Huffman *huffman) {
    for (int place = 0; place < RECORD; place++) {
        int kind = place == RECORD - 1                       ? DC
                   : place >= RECORD - 1 - LONGEST_FIRST     ? LAST_AC
                   : place >= FIRST_COEFFICIENT              ? AC
                   : place >= FIRST_COEFFICIENT - LONG_SHIFT ? LONG_AC
                                                             : OVERRUN;
        huffman->table_of_place[place] = table(huffman, kind, 0);
    }
    memset(table(huffman, DC, SLOTS), 0, LOOKUP_SIZE * sizeof(Entry));
    memset(table(huffman, OVERRUN, 0), 0, (SLOTS + 1) * LOOKUP_SIZE * sizeof(Entry));
    memset(huffman->codes, 0xFF, sizeof huffman->codes);
    memset(huffman->users, 0, sizeof huffman->users);
    huffman->newest_slot = 0;
}

/* The entry for a code of `length` bits, which the first bit of its value follows. */
static Entry entry_for(int symbol, bool is_dc, int code, int length, bool positive) {
    int size = symbol & 15, run = symbol >> 4;
    bool ends = !is_dc && !symbol;
    if (size > (is_dc ? 11 : 10) || (!size && run && run != 15))
        return (Entry){.known_bits = NEVER};
    return (Entry){
        .bits = (uint8_t)(length + size),
        .first_advance = (uint8_t)(is_dc ? FIRST_COEFFICIENT + 1 : run + 1),
        .end_of_block = ends ? 63 : 0,
        .known_bits = (uint8_t)(length + (size > 0)),
        .bias = (uint16_t)(-(code << size) - (positive ? 0 : (1 << size) - 1)),
    };
}

/* Copying it as one number keeps compilers from storing each field by itself. */
INLINE void repeat(Entry *entries, Entry entry, int count) {
    uint64_t whole;
    memcpy(&whole, &entry, sizeof whole);
    for (int at = 0; at < count; at++) memcpy(&entries[at], &whole, sizeof whole);
}

/* Fills a table with single symbols, for the codes that start with `prefix` ones.
   Returns how many ones all the codes that are too long for it start with. */
static int fill(Entry *entries, const Code *codes, bool is_dc, int prefix) {
    int shared = 0, code = 0, first = (1 << 16) - (1 << (16 - prefix));
    const uint8_t *symbol = codes->symbols;
    bool all_fit = true;
    repeat(entries, (Entry){.known_bits = NEVER}, LOOKUP_SIZE);
    for (int length = 1; length <= 16; length++, code <<= 1) {
        for (int n = 0; n < codes->counts[length - 1]; n++, code++, symbol++) {
            if (code << (16 - length) < first) continue;
            int rest = length - prefix, own = code & ((1 << rest) - 1);
            for (int sign = 0; sign <= ((*symbol & 15) > 0); sign++) {
                Entry entry = entry_for(*symbol, is_dc, own, rest, sign);
                if (!entry.bits) continue;
                if (entry.known_bits > LOOKUP_BITS || entry.bits > MOST_BITS) {
                    if (all_fit) shared = __builtin_clz(~((unsigned)code << (32 - length)));
                    all_fit = false;
                    continue;
                }
                if (prefix) entry.first_advance += LONG_SHIFT;
                int span = LOOKUP_SIZE >> entry.known_bits;
                repeat(entries + (own << (LOOKUP_BITS - rest)) + sign * span, entry, span);
            }
        }
    }
    return MIN(shared, LOOKUP_BITS);
}

/* Adds the next AC symbol to each entry that has room for it. */
static void pair(Entry *entries, const Entry *singles, bool is_dc) {
    for (int at = 0, end; at < LOOKUP_SIZE; at = end) {
        Entry first = entries[at];
        int spare = LOOKUP_BITS - first.bits;
        end = at + 1;
        if (spare <= 0 || first.known_bits == NEVER) continue;
        end = at + (1 << spare); /* All these have the same first symbol and value. */
        int head = at >> spare, value = (int16_t)(head + first.bias);
        if (first.end_of_block || value != (int8_t)value) continue;
        if (!is_dc && first.first_advance > LONGEST_FIRST) continue;
        for (int rest = 0; rest < 1 << spare; rest++) {
            Entry second = singles[rest << first.bits];
            if (second.known_bits > spare || first.bits + second.bits > MOST_BITS) continue;
            Entry both = {
                .bits = (uint8_t)(first.bits + second.bits),
                .first_advance = first.first_advance,
                .first_value = (int8_t)value,
                .advance = (int8_t)second.first_advance,
                .end_of_block = second.end_of_block,
                .bias = (uint16_t)(second.bias - (head << second.bits)),
            };
            int span = 1 << (spare - second.known_bits);
            repeat(entries + at + rest, both, span);
            rest += span - 1;
        }
    }
}

static void build(Huffman *huffman, int slot, const Codes *codes) {
    Entry *singles = table(huffman, LAST_AC, slot), *dc = table(huffman, DC, slot);
    int prefix = huffman->long_prefix[slot] = fill(singles, &codes->ac, false, 0);
    if (prefix) {
        Entry leading_ones = {.bits = (uint8_t)prefix,
                              .first_advance = 1,
                              .advance = -1 - LONG_SHIFT,
                              .known_bits = NEVER};
        for (int at = LOOKUP_SIZE - (LOOKUP_SIZE >> prefix); at < LOOKUP_SIZE; at++)
            if (!singles[at].bits) singles[at] = leading_ones;
        fill(table(huffman, LONG_AC, slot), &codes->ac, false, prefix);
    }
    fill(dc, &codes->dc, true, 0);
    pair(dc, singles, true);
    pair(memcpy(table(huffman, AC, slot), singles, LOOKUP_SIZE * sizeof *singles), singles, false);
    huffman->codes[slot] = *codes;
}

/* Files with the same codes share their tables. The caller gives the slot back through `users`. */
int take_slot(Huffman *huffman, const Codes *codes) {
    int slot = 0;
    while (slot < SLOTS && memcmp(&huffman->codes[slot], codes, sizeof *codes)) slot++;
    if (slot == SLOTS) {
        slot = huffman->newest_slot; /* Taking turns keeps the usual codes for longer. */
        do slot = (slot + 1) % SLOTS;
        while (huffman->users[slot]);
        build(huffman, huffman->newest_slot = slot, codes);
    }
    huffman->users[slot]++;
    return slot;
}

INLINE uint64_t bits_at(uint64_t bit) {
    uint64_t bytes;
    memcpy(&bytes, (const void *)(uintptr_t)(bit >> 3), 8);
    return __builtin_bswap64(bytes) << (bit & 7);
}

INLINE void store(Huffman *huffman, const Entry *entry, uint64_t *bits, size_t *place) {
    unsigned used = entry->bits;
    size_t first = *place + entry->first_advance;
    *place = (first + entry->advance) | entry->end_of_block;
    int16_t value = (int16_t)((*bits >> (-used & 63)) + entry->bias);
    huffman->coefficients[first] = entry->first_value;
    huffman->coefficients[*place] = value;
    *bits <<= used;
}

INLINE const Entry *look_up(const Huffman *huffman, uint64_t bits, size_t place) {
    const char *first = (const char *)huffman->table_of_place[place % RECORD] +
                        huffman->slot_of_record[(place + 1) / RECORD];
    __asm__("" : "+r"(first)); /* Any other order of the sums takes more instructions. */
    const Entry *entry = (const Entry *)first + (bits >> (64 - LOOKUP_BITS));
    __asm__ volatile("" : "+r"(entry)); /* Or the compiler would put this off until its use. */
    return entry;
}

/* Each load gets a one as its lowest bit. How far that has moved is how many bits were used. */
INLINE int advance(Huffman *huffman, Cursor *const *cursors, const int count) {
    uint64_t bits[LANES];
    volatile uint64_t loaded_from[LANES]; /* Registers are too few for these. */
    size_t place[LANES];
    const Entry *entries[LANES];
    int stopped;
    UNROLLED_FOR (int n = 0; n < count; n++)
        bits[n] = 1, loaded_from[n] = cursors[n]->bit, place[n] = cursors[n]->place;
    for (;;) {
        UNROLLED_FOR (int n = 0; n < count; n++) {
            uint64_t bit = loaded_from[n] + __builtin_ctzll(bits[n]);
            loaded_from[n] = bit, bits[n] = bits_at(bit) | 1;
        }
/* Compilers do not unroll a loop with several exits, and would keep the lanes in memory. */
#define STEP(n)                                                                                    \
    if (n < count) {                                                                               \
        if (__builtin_expect(!entries[n]->bits, 0)) {                                              \
            stopped = n;                                                                           \
            break;                                                                                 \
        }                                                                                          \
        store(huffman, entries[n], &bits[n], &place[n]);                                           \
    }
#define ROUND                                                                                      \
    UNROLLED_FOR (int n = 0; n < count; n++) entries[n] = look_up(huffman, bits[n], place[n]);     \
    STEP(0)                                                                                        \
    STEP(1)                                                                                        \
    STEP(2)                                                                                        \
    STEP(3)
        ROUND
        ROUND
        ROUND
    }
    UNROLLED_FOR (int n = 0; n < count; n++)
        *cursors[n] = (Cursor){loaded_from[n] + __builtin_ctzll(bits[n]), place[n]};
    return stopped;
}

/* Runs until one of the lanes stops, and says which. */
int advance_lanes(Huffman *huffman, Cursor *const *cursors, int count) {
    switch (count) {
    case 1: return advance(huffman, cursors, 1);
    case 2: return advance(huffman, cursors, 2);
    case 3: return advance(huffman, cursors, 3);
    default: return advance(huffman, cursors, LANES);
    }
}

/* For a lane that stopped inside its run: finds the code by its length (F.2.2.3). */
bool decode_rare_symbol(Huffman *huffman, Cursor *cursor) {
    size_t within = cursor->place % RECORD;
    if (within < FIRST_COEFFICIENT - LONG_SHIFT) return false;
    int slot = huffman->slot_of_record[(cursor->place + 1) / RECORD] / SLOT_BYTES;
    if (within < FIRST_COEFFICIENT)
        cursor->place += LONG_SHIFT, cursor->bit -= huffman->long_prefix[slot];
    bool is_dc = within == RECORD - 1;
    const Code *codes = is_dc ? &huffman->codes[slot].dc : &huffman->codes[slot].ac;
    uint64_t bits = bits_at(cursor->bit);
    for (int length = 1, first = 0, shorter = 0; length <= 16; length++) {
        int code = (int)(bits >> (64 - length)), count = codes->counts[length - 1];
        if (code - first < count) {
            Entry entry = entry_for(codes->symbols[shorter + code - first], is_dc, code, length,
                                    bits << length >> 63);
            if (entry.bits) store(huffman, &entry, &bits, &cursor->place);
            cursor->bit += entry.bits;
            return entry.bits;
        }
        shorter += count, first = (first + count) << 1;
    }
    return false;
}
