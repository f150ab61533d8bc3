// The convolution of images that are mostly 0, or its weights' gradient. `convolutions.py` puts the sizes before it.
//
// Each number that is not 0 adds the whole kernel to a canvas: the output, with wide margins and turned by half a
// circle. A row of the kernel is then one run of memory, and no number is too near an edge.
// Channels come last, and the weights are [inputs, height, width, outputs].
constexpr int IMAGE = HEIGHT * WIDTH * INPUTS, RUN = KERNEL_WIDTH * OUTPUTS, WEIGHTS = INPUTS * KERNEL_HEIGHT * RUN;
constexpr int ROWS = HEIGHT + 2 * ROW_PADDING - KERNEL_HEIGHT + 1;
constexpr int COLUMNS = WIDTH + 2 * COLUMN_PADDING - KERNEL_WIDTH + 1;
constexpr int OUTPUT = ROWS * COLUMNS * OUTPUTS, CANVAS_ROW = (WIDTH + KERNEL_WIDTH - 1) * OUTPUTS;
constexpr int CANVAS = (HEIGHT + KERNEL_HEIGHT - 1) * CANVAS_ROW;

// Takes an output off the canvas, or puts its gradient there. The margins reach no result, so they are never cleared.
INLINE void exchange(float* canvas, float* output) {
    // The first output lies furthest on.
    canvas += (HEIGHT - 1 + ROW_PADDING) * CANVAS_ROW + (WIDTH - 1 + COLUMN_PADDING) * OUTPUTS;
    for (int i = 0; i < ROWS; i++)
        for (int j = 0; j < COLUMNS; j++, output += OUTPUTS) {
            float* turned = canvas - i * CANVAS_ROW - j * OUTPUTS;
            UNROLLED for (int n = 0; n < OUTPUTS / LANES; n++) {
                Unaligned &a = ((Unaligned*)turned)[n], &b = ((Unaligned*)output)[n];
                IS_GRADIENT ? a = b : (b = a, a = Vector{});
            }
        }
}

// Adds the image times the weights to the canvas, or for the gradient, the image times the canvas to the weights.
INLINE void add_terms(float* canvas, float* weights, const float* image, bool skips) {
    ROLLED for (int start = 0; start < IMAGE; start += MASK_BITS) {
        // The last mask overlaps the one before, so as not to read past the image.
        const int first = smaller(start, IMAGE - MASK_BITS);
        for (Mask mask = (skips ? mask_of(image + first) : ~0ULL) >> (start - first); mask; mask &= mask - 1) {
            const unsigned place = start + __builtin_ctzll(mask), turned = HEIGHT * WIDTH - 1 - place / INPUTS;
            float* on_canvas = canvas + turned / WIDTH * CANVAS_ROW + turned % WIDTH * OUTPUTS;
            float* in_kernel = weights + place % INPUTS * KERNEL_HEIGHT * RUN;
            const float factor = image[place];
            for (int i = 0; i < KERNEL_HEIGHT; i++, on_canvas += CANVAS_ROW, in_kernel += RUN)
                UNROLLED for (int n = 0; n < RUN / LANES; n++) {
                    Unaligned &a = ((Unaligned*)on_canvas)[n], &b = ((Unaligned*)in_kernel)[n];
                    IS_GRADIENT ? b += factor * a : a += factor * b;
                }
        }
    }
}

// Takes the target, the images, and then the weights or the output's gradient.
EXPORT bool kernel_@(float* const* pointers) {
    float *target = pointers[0], *images = pointers[1], *source = pointers[2];
    alignas(64) float canvas[CANVAS] = {};
    if (IS_GRADIENT) __builtin_memset(target, 0, WEIGHTS * sizeof(float));
    const bool skips = is_finite(source, IS_GRADIENT ? COUNT * OUTPUT : WEIGHTS);
    for (long n = 0; n < COUNT; n++) {
        if (IS_GRADIENT) exchange(canvas, source + n * OUTPUT);
        add_terms(canvas, IS_GRADIENT ? target : source, images + n * IMAGE, skips);
        if (!IS_GRADIENT) exchange(canvas, target + n * OUTPUT);
    }
    return false;
}
