/* Coefficients to pixels. The weights and the rounding are those that libjpeg's results have. */

#include "kernel.h"
#include "vectors.h"

enum {
    MARGIN = 64, /* Before and after a row of samples, for its edges and for whole vectors. */
    /* No real image has more in one column of a block. With more, libjpeg's own sums can overflow.
     */
    LARGEST_COLUMN = 2900,
};

/* Where each frequency, by row and column, stands in a block (figure A.6). */
static const uint8_t ZIGZAG[8][8] = {
    {0, 1, 5, 6, 14, 15, 27, 28},     {2, 4, 7, 13, 16, 26, 29, 42},
    {3, 8, 12, 17, 25, 30, 41, 43},   {9, 11, 18, 24, 31, 40, 44, 53},
    {10, 19, 23, 32, 39, 45, 52, 54}, {20, 22, 33, 38, 46, 51, 55, 60},
    {21, 34, 37, 47, 50, 56, 59, 61}, {35, 36, 48, 49, 57, 58, 62, 63},
};

/* The weights of frequencies 1, 3, 5 and 7 in the first half of 2, 4 and 8 samples. */
static const int16_t ODD_WEIGHTS[7][4] = {
    {29692, -10426, 6967, -5906}, {20995, 7373, -4926, -4176},  {8697, -17799, 11893, -1730},
    {11363, 9633, 6437, 2260},    {9633, -2259, -11362, -6436}, {6437, -11362, 2261, 9633},
    {2260, -6436, 9633, -11363},
};

/* One dimension of the inverse DCT (A.3.3), to `size` samples. Each word is another block's. */
INLINE void inverse_dct(const Words *in, Words *out, const int size, int shift, int offset) {
    Longs halves[2][8];
    shift += size == 8 ? 0 : size == 4 ? 1 : 2;
    UNROLLED_FOR (int half = 0; half < 2; half++) {
        Longs even[4], rounding = (Longs){0} + ((2 * offset + 1) << (shift - 1));
        if (size == 8) {
            Longs sum = dot(in[0], in[4], half, 8192, 8192) + rounding,
                  outer = dot(in[2], in[6], half, 10703, 4433);
            Longs gap = dot(in[0], in[4], half, 8192, -8192) + rounding,
                  inner = dot(in[2], in[6], half, 4433, -10704);
            even[0] = sum + outer, even[1] = gap + inner, even[2] = gap - inner,
            even[3] = sum - outer;
        } else {
            Longs mean = dot(in[0], in[0], half, 16384, size == 4 ? 0 : 16384) + rounding;
            Longs slope = size == 4 ? dot(in[2], in[6], half, 15137, -6270) : (Longs){0};
            even[0] = mean + slope, even[1] = mean - slope;
        }
        UNROLLED_FOR (int n = 0; n < size / 2; n++) {
            const int16_t *weights = ODD_WEIGHTS[size / 2 - 1 + n];
            Longs odd = dot(in[1], in[3], half, weights[0], weights[1]) +
                        dot(in[5], in[7], half, weights[2], weights[3]);
            halves[half][n] = (even[n] + odd) >> shift;
            halves[half][size - 1 - n] = (even[n] - odd) >> shift;
        }
    }
    UNROLLED_FOR (int n = 0; n < size; n++) out[n] = narrow(halves[0][n], halves[1][n]);
}

/* Interleaves the words of `count` vectors. For 8, that transposes each group. */
INLINE void interleave(Words *vectors, const int count) {
    UNROLLED_FOR (int rounds = __builtin_ctz(count); rounds; rounds--) {
        Words mixed[8];
        UNROLLED_FOR (int n = 0; n < count; n++)
            mixed[n] = zip(vectors[n / 2], vectors[n / 2 + count / 2], n % 2);
        UNROLLED_FOR (int n = 0; n < count; n++) vectors[n] = mixed[n];
    }
}

/* Blocks that lie side by side in the image. In an MCU there are `across` of them. */
typedef struct {
    const int16_t *first, *quantisers;
    int across, mcu_blocks;
} Blocks;

INLINE size_t offset_of(Blocks blocks, int n) {
    return (size_t)(blocks.across == 1 ? n * blocks.mcu_blocks
                                       : n / 2 * blocks.mcu_blocks + n % 2) *
           RECORD;
}

/* A smaller transform leaves some frequencies out. */
INLINE bool is_used(int frequency, int size) { return size == 8 || !frequency || frequency % size; }

/* Turns WIDTH blocks into `size` rows of samples. */
INLINE bool transform(Blocks blocks, uint8_t *samples, size_t stride, const int size) {
    Words zigzag[64], columns[8][8];
    Unsigned excess = {0};
    size_t offsets[9]; /* The ninth block is the first of the second group. */
    UNROLLED_FOR (int n = 0; n < 9; n++) offsets[n] = offset_of(blocks, n);
    for (int k = 0; k < 64; k += 8) {
        Words rows[8];
        UNROLLED_FOR (int n = 0; n < 8; n++)
            rows[n] = load_groups(blocks.first + offsets[n] + k, offsets[8]);
        interleave(rows, 8);
        UNROLLED_FOR (int n = 0; n < 8; n++)
            zigzag[k + n] = (Words)((Unsigned)rows[n] * (uint16_t)blocks.quantisers[k + n]);
    }
    for (int x = 0; x < 8; x++) {
        Words in[8], out[8];
        Unsigned total = {0};
        if (!is_used(x, size)) continue;
        UNROLLED_FOR (int y = 0; y < 8; y++)
            in[y] = zigzag[ZIGZAG[y][x]], total = add_magnitude(total, in[y]);
        excess |= (Unsigned)(total > LARGEST_COLUMN);
        inverse_dct(in, out, size, 11, 0);
        UNROLLED_FOR (int y = 0; y < size; y++) columns[y][x] = out[y];
    }
    if (memcmp(&excess, &(Unsigned){0}, sizeof excess)) return false;
    for (int y = 0; y < size; y++, samples += stride) {
        Words out[8], pairs[4];
        inverse_dct(columns[y], out, size, 18, 128);
        UNROLLED_FOR (int n = 0; n < size / 2; n++)
            pairs[n] = byte_pairs(out[2 * n], out[2 * n + 1]);
        interleave(pairs, size / 2);
        UNROLLED_FOR (int n = 0; n < size / 2; n++)
            store_groups(samples + 16 * n, 8 * size, pairs[n]);
    }
    return true;
}

/* At an eighth of the size, a block is its mean. */
static bool take_means(Blocks blocks, uint8_t *samples) {
    bool fits = true;
    for (int n = 0; n < WIDTH; n++) {
        int total = blocks.first[offset_of(blocks, n)] * blocks.quantisers[0],
            mean = ((total + 4) >> 3) + 128;
        fits &= total >= -LARGEST_COLUMN && total <= LARGEST_COLUMN;
        samples[n] = (uint8_t)MAX(0, MIN(255, mean));
    }
    return fits;
}

static uint8_t *row_of(const Plane *plane, int y) {
    return plane->samples + (y & (2 * plane->rows - 1)) * plane->stride + MARGIN;
}

/* Transforms `count` MCUs, from this row and column on, into the planes. */
bool transform_chunk(Image *image, const int16_t *records, int row, int column, int count) {
    count = MIN(count, image->end_column - column);
    if (row < image->first_row || row >= image->end_row || column < image->first_column)
        return true;
    records += FIRST_COEFFICIENT;
    for (int n = 0; n < image->output.channels; n++) {
        const Component *component = &image->header.component[n];
        const Plane *plane = &image->plane[n];
        int across = component->across, size = plane->block_size;
        for (int y = 0; y < component->down; y++, records += across * RECORD) {
            uint8_t *samples = row_of(plane, row * plane->rows + y * size) + column * across * size;
            for (int x = 0; x < count * across; x += WIDTH, samples += WIDTH * size) {
                Blocks blocks = {records + x / across * image->blocks * RECORD,
                                 component->quantisers, across, image->blocks};
                if (!(size == 8   ? transform(blocks, samples, plane->stride, 8)
                      : size == 4 ? transform(blocks, samples, plane->stride, 4)
                      : size == 2 ? transform(blocks, samples, plane->stride, 2)
                                  : take_means(blocks, samples)))
                    return false;
            }
        }
    }
    return true;
}

static int divide_up(int a, int b) { return (a + b - 1) / b; }

/* Works out the MCUs and the planes, and returns how many bytes the planes need. */
size_t lay_out(Image *image) {
    const Header *header = &image->header;
    const Output *output = &image->output;
    int across = header->component[0].across, down = header->component[0].down,
        size = 8 / output->reduction;
    image->blocks = across * down + header->components - 1;
    image->mcu_columns = divide_up(header->width, 8 * across);
    image->mcu_rows = divide_up(header->height, 8 * down);
    /* Colour is blended with that of the next samples, which may lie in the next MCU. */
    image->first_column = MAX(0, output->left - 2 * (across - 1)) / (size * across);
    image->end_column = divide_up(output->right + 2 * (across - 1), size * across);
    image->first_row = MAX(0, output->top - 2 * (down - 1)) / (size * down);
    image->end_row = divide_up(output->bottom + 2 * (down - 1), size * down);
    image->rows_done = output->top;
    size_t bytes = 0;
    for (int n = 0; n < output->channels; n++) {
        Plane *plane = &image->plane[n];
        /* A smaller image of 4:2:0 gets its colour from a larger transform, not by upsampling. */
        plane->block_size = n && down == 2 && size < 8 ? 2 * size : size;
        plane->rows = plane->block_size * header->component[n].down;
        plane->stride = (size_t)(image->mcu_columns + CHUNK_MCUS) * header->component[n].across *
                            plane->block_size +
                        2 * MARGIN;
        bytes += 2 * plane->rows * plane->stride;
    }
    return bytes;
}

INLINE void split_bytes(const uint8_t *at, Words *even_and_odd) {
    Unsigned both;
    memcpy(&both, at, sizeof both);
    even_and_odd[0] = (Words)(both & 255), even_and_odd[1] = (Words)(both >> 8);
}

/* The two rows of a plane that a row of pixels lies between, and how to blend them. */
typedef struct {
    const uint8_t *near[3], *far[3];
    int reach;
    int16_t rounding[2];
} Blend;

/* Twice as many samples: each is 3/4 of the nearest one and 1/4 of the next, in both directions. */
INLINE void upsample(const Blend *blend, int n, int x, Words *even_and_odd) {
    Words columns[3];
    UNROLLED_FOR (int side = 0; side < 3; side++) {
        int at = x + (side - 1) * blend->reach;
        columns[side] = 3 * widen_bytes(blend->near[n] + at) + widen_bytes(blend->far[n] + at);
    }
    UNROLLED_FOR (int odd = 0; odd < 2; odd++)
        even_and_odd[odd] = (3 * columns[1] + columns[2 * odd] + blend->rounding[odd]) >> 4;
}

/* YCbCr to RGB, as JFIF defines it. It may write past the window, into rows that come later. */
INLINE void convert_row(const Output output, const Blend blend, int y, const bool upsamples) {
    uint8_t *end = output.pixels + (size_t)output.height * output.width * 3;
    for (int x = output.left & ~1; x < output.right; x += 2 * WIDTH) {
        Words planes[3][2], colours[3][2];
        UNROLLED_FOR (int n = 0; n < 3; n++) {
            if (n && upsamples)
                upsample(&blend, n, x / 2, planes[n]);
            else
                split_bytes(blend.near[n] + x, planes[n]);
        }
        UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
            Words luma = planes[0][odd], blue = planes[1][odd] - 128, red = planes[2][odd] - 128;
            Longs green[2];
            UNROLLED_FOR (int half = 0; half < 2; half++)
                green[half] = (dot(blue, red, half, -22554, 18734) + 32768) >> 16;
            colours[0][odd] = luma + red + scale(red, 13172);
            colours[1][odd] = luma - red + narrow(green[0], green[1]);
            colours[2][odd] = luma + blue + blue + scale(blue, -7471);
        }
        uint8_t *at = output.pixels + ((size_t)y * output.width + x) * 3, last[6 * WIDTH];
        bool fits = end - at >= (ptrdiff_t)sizeof last;
        store_pixels(fits ? at : last, colours);
        if (!fits) memcpy(at, last, end - at);
    }
}

/* Writes the rows of pixels that are known once this row of MCUs is in the planes. */
void write_rows(Image *image, int mcu_row) {
    const Output *output = &image->output;
    const Plane *planes = image->plane;
    if (mcu_row < image->first_row || mcu_row >= image->end_row) return;
    bool in_colour = output->channels == 3, taller = in_colour && planes[1].rows < planes[0].rows;
    bool wider = in_colour &&
                 planes[1].block_size < planes[0].block_size * image->header.component[0].across;
    int colour_columns = divide_up(output->width, 2), colour_rows = divide_up(output->height, 2);
    /* libjpeg repeats samples, and does not blend them, in the smallest images. */
    Blend blend = {.reach = output->reduction < 8 && colour_columns > 2,
                   .rounding = {taller ? 8 : 4, taller ? 7 : 8}};
    for (int n = 1; wider && n < 3; n++)
        for (int y = 0; y < planes[n].rows; y++) {
            uint8_t *row = row_of(&planes[n], mcu_row * planes[n].rows + y);
            row[-1] = row[0], row[colour_columns] = row[colour_columns - 1];
        }
    int known = (mcu_row + 1) * planes[0].rows - (taller && mcu_row + 1 < image->mcu_rows);
    for (; image->rows_done < MIN(known, output->bottom); image->rows_done++) {
        int y = image->rows_done, near = taller ? y / 2 : y;
        int far = taller && blend.reach ? MAX(0, MIN(colour_rows - 1, near + y % 2 * 2 - 1)) : near;
        for (int n = 0; n < output->channels; n++)
            blend.near[n] = row_of(&planes[n], n ? near : y),
            blend.far[n] = row_of(&planes[n], far);
        if (!in_colour)
            memcpy(output->pixels + (size_t)y * output->width + output->left,
                   blend.near[0] + output->left, output->right - output->left);
        else if (wider)
            convert_row(*output, blend, y, true);
        else
            convert_row(*output, blend, y, false);
    }
}
