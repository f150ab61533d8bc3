// The matrix product and the transposition. It follows vectors.h.
//
// An element of a product is always rounded in the same way: its terms are added in order, DEPTH at a time, and then
// those sums are. So neither the size of a tile, nor skipping zeros, nor the number of threads changes a result.

// A tile has up to TALLEST rows of WIDEST vectors, which fit in the registers, and a panel is SPAN vectors wide.
// A term costs about SKIPPING_COST times as much in `skipping` as in a tile, since it needs more loads.
#if defined(__AVX512F__)
constexpr int TALLEST = 6, WIDEST = 4, SPAN = 4;
constexpr float SKIPPING_COST = 1.8f;
#elif defined(__AVX__)
constexpr int TALLEST = 6, WIDEST = 2, SPAN = 8;
constexpr float SKIPPING_COST = 1.15f;
#elif defined(__aarch64__)
constexpr int TALLEST = 4, WIDEST = 4, SPAN = 16;
constexpr float SKIPPING_COST = 1.6f;
#else
constexpr int TALLEST = 6, WIDEST = 2, SPAN = 8;
constexpr float SKIPPING_COST = 1.15f;
#endif
// A panel is a copy of DEPTH rows and COLUMNS columns of the right matrix, which stays in the first-level cache.
constexpr int DEPTH = MASK_BITS, COLUMNS = SPAN * LANES;
// A panel serves a block of the left matrix's rows, a group at a time.
constexpr int GROUP = 48, BLOCK = 6 * GROUP;

struct Matrix {
    float* data;
    Int row_stride, column_stride;
    float* at(Int row, Int column) const { return data + row * row_stride + column * column_stride; }
    Matrix from(Int row, Int column) const { return {at(row, column), row_stride, column_stride}; }
    Matrix transposed() const { return {data, column_stride, row_stride}; }
};

INLINE Int count_of(Int whole, Int part) { return (whole + part - 1) / part; }

// Zipping the first half of the rows with the second, twice over, transposes a square of 4. This zips each run of 4
// lanes by itself, since moving numbers between such runs is slow. With a STEP of 4 or more, it swaps whole runs.
template <int STEP, int HALF, int... LANE> INLINE Vector mixed(Vector a, Vector b) {
    if constexpr (constexpr int n = sizeof...(LANE); n < LANES) {
        constexpr int zipped = n / 4 * 4 + 2 * HALF + n % 4 / 2 + n % 2 * LANES;
        constexpr int swapped = (n & ~STEP) + HALF * STEP + (n & STEP ? LANES : 0);
        return mixed<STEP, HALF, LANE..., (STEP < 4 ? zipped : swapped)>(a, b);
    } else {
#ifdef __clang__
        return __builtin_shufflevector(a, b, LANE...);
#else
        return __builtin_shuffle(a, b, Integers{LANE...});
#endif
    }
}

template <int STEP = LANES / 2> INLINE void transpose(Vector (&rows)[LANES]) {
    if constexpr (STEP > 0) {
        UNROLLED for (int i = 0; i < LANES; i++)
            if (!(i & STEP)) {
                const Vector a = rows[i], b = rows[i + STEP];
                rows[i] = mixed<STEP, 0>(a, b), rows[i + STEP] = mixed<STEP, 1>(a, b);
            }
        transpose<STEP / 2>(rows);
    }
}

template <bool ADDS, int WIDTH> INLINE void move_run(float* to, const float* from) {
    typedef typename Run<WIDTH>::Type Numbers;
    *(Numbers*)to = ADDS ? *(Numbers*)to + *(const Numbers*)from : *(const Numbers*)from;
}

// The columns that do not fill a vector, in ever narrower strips.
template <bool ADDS, int WIDTH> INLINE void move_rest(float* to, Int stride, const Matrix from, Int rows, Int columns) {
    if (const Int j = columns / (2 * WIDTH) * (2 * WIDTH); columns & WIDTH)
        ROLLED for (Int i = 0; i < rows; i++)
            move_run<ADDS, WIDTH>(to + i * stride + j, from.data + i * from.row_stride + j);
    if constexpr (WIDTH > 1) move_rest<ADDS, WIDTH / 2>(to, stride, from, rows, columns);
}

template <bool ADDS> APART void move_singly(Matrix to, Matrix from, Int rows, Int columns) {
    if (rows > columns) return move_singly<ADDS>(to.transposed(), from.transposed(), columns, rows);
    for (Int i = 0; i < rows; i++)
        _Pragma("GCC unroll 4") for (Int j = 0; j < columns; j++) move_run<ADDS, 1>(to.at(i, j), from.at(i, j));
}

// Copies or adds a matrix to one whose rows are contiguous.
template <bool ADDS> APART void move(float* to, Int stride, const Matrix& source, Int rows, Int columns) {
    const Matrix from = source, target = {to, stride, 1};
    const Int height = from.row_stride == 1 ? rows / LANES * LANES : 0, width = columns / LANES * LANES;
    if (from.column_stride == 1) {
        for (Int i = 0; i < rows; i++)
            for (Int j = 0; j < width; j += LANES)
                move_run<ADDS, LANES>(target.at(i, j), from.data + i * from.row_stride + j);
        return move_rest<ADDS, LANES / 2>(to, stride, from, rows, columns);
    }
    // The squares follow the lines that lie further apart, since those compete for the same sets of the cache.
    const bool is_by_rows = stride > from.column_stride;
    for (Int outer = 0; outer < (is_by_rows ? height : width); outer += LANES)
        for (Int inner = 0; inner < (is_by_rows ? width : height); inner += LANES) {
            const Int i = is_by_rows ? outer : inner, j = is_by_rows ? inner : outer;
            Vector square[LANES];
            UNROLLED for (int n = 0; n < LANES; n++)
                square[n] = *(Unaligned*)(from.data + i + (j + n) * from.column_stride);
            transpose(square);
            UNROLLED for (int n = 0; n < LANES; n++) move_run<ADDS, LANES>(target.at(i + n, j), (float*)&square[n]);
        }
    if (width < columns) move_singly<ADDS>(target.from(0, width), from.from(0, width), height, columns - width);
    if (height < rows) move_singly<ADDS>(target.from(height, 0), from.from(height, 0), rows - height, columns);
}

// Into rows of WIDTH numbers. Zeros fill each row up to `filled`.
template <int WIDTH> INLINE void pack(Vector* to, const Matrix& from, Int rows, Int columns, Int filled) {
    for (Int j = columns / LANES; j * LANES < filled; j++)
        ROLLED for (Int i = 0; i < rows; i++) to[i * (WIDTH / LANES) + j] = Vector{};
    move<false>((float*)to, WIDTH, from, rows, columns);
}

// Rows of the left matrix, to be multiplied by a panel. The result has whole vectors, in contiguous rows.
struct Work {
    float* out;
    Int out_stride;
    Matrix left;
    const Vector* panel;
    Int depth;
    bool adds;
};

template <int ROWS, int WIDTH> INLINE void store(float* out, Int stride, const Vector (&sums)[ROWS][WIDTH], bool adds) {
    if (adds) {
        UNROLLED for (int i = 0; i < ROWS; i++)
            UNROLLED for (int j = 0; j < WIDTH; j++) ((Unaligned*)(out + i * stride))[j] += sums[i][j];
    } else {
        UNROLLED for (int i = 0; i < ROWS; i++)
            UNROLLED for (int j = 0; j < WIDTH; j++) ((Unaligned*)(out + i * stride))[j] = sums[i][j];
    }
}

// ROWS rows from `row` on, and the vectors from `first` up to `end`.
template <int ROWS, int WIDTH> APART void tiles(const Work& work, Int row, Int first, Int end) {
    const Matrix left = work.left.from(row, 0);
    for (; first < end; first += WIDTH) {
        Vector sums[ROWS][WIDTH] = {};
        const Vector* right = work.panel + first;
        Int k = 0;
        do {
            UNROLLED for (int i = 0; i < ROWS; i++)
                UNROLLED for (int j = 0; j < WIDTH; j++) sums[i][j] += *left.at(i, k) * right[k * SPAN + j];
        } while (++k < work.depth);
        store(work.out + row * work.out_stride + first * LANES, work.out_stride, sums, work.adds);
    }
}

template <int WIDTH = WIDEST> INLINE void dense(const Work& work, Int rows, Int first, Int vectors) {
    if (const Int end = first + (vectors - first) / WIDTH * WIDTH; end > first) {
        Int i = 0;
        // Two tiles of 4 rows are quicker than one of 6 and one of 2.
        for (; i + TALLEST <= rows && i + 8 != rows; i += TALLEST) tiles<TALLEST, WIDTH>(work, i, first, end);
        for (; i + 4 <= rows; i += 4) tiles<4, WIDTH>(work, i, first, end);
        for (; i + 2 <= rows; i += 2) tiles<2, WIDTH>(work, i, first, end);
        if (i < rows) tiles<1, WIDTH>(work, i, first, end);
        first = end;
    }
    if constexpr (WIDTH > 1) dense<WIDTH / 2>(work, rows, first, vectors);
}

// Leaves out the terms whose left factor is 0, as half or more are after a ReLU. The left rows are contiguous.
APART void skipping(const Work& given, Int rows, const Mask* masks) {
    const Work work = given;
    for (Int i = 0; i < rows; i++) {
        Vector sums[1][SPAN] = {};
        const float* left = work.left.data + i * work.left.row_stride;
        for (Mask mask = masks[i]; mask; mask &= mask - 1) {
            const Int k = (unsigned)__builtin_ctzll(mask);
            const Vector* right = work.panel + k * SPAN;
            UNROLLED for (int j = 0; j < SPAN; j++) sums[0][j] += left[k] * right[j];
        }
        store(work.out + i * work.out_stride, 0, sums, work.adds);
    }
}

// For up to BLOCK rows and DEPTH terms.
static void multiply(Matrix out, Matrix left, Matrix right, Int rows, Int depth, Int columns, bool adds,
                     bool may_skip) {
    Vector panel[DEPTH * SPAN], results[GROUP * SPAN], lefts[BLOCK * DEPTH / LANES];
    Mask masks[BLOCK];
    if (may_skip && (left.column_stride != 1 || depth < DEPTH)) {
        pack<DEPTH>(lefts, left, rows, depth, DEPTH);
        left = {(float*)lefts, DEPTH, 1};
    }
    if (may_skip) ROLLED for (Int i = 0; i < rows; i++) masks[i] = mask_of(left.at(i, 0));
    for (Int j = 0; j < columns; j += COLUMNS) {
        const Int width = smaller<Int>(columns - j, COLUMNS), vectors = count_of(width, LANES);
        pack<COLUMNS>(panel, right.from(0, j), depth, width, may_skip ? COLUMNS : width);
        const bool skips = may_skip && is_finite((float*)panel, depth * COLUMNS);
        const bool is_direct = out.column_stride == 1 && width == (skips ? SPAN : vectors) * LANES;
        for (Int i = 0; i < rows; i += GROUP) {
            const Int height = smaller<Int>(rows - i, GROUP);
            const Matrix own = {(float*)results, COLUMNS, 1}, target = is_direct ? out.from(i, j) : own;
            const Work work = {target.data, target.row_stride, left.from(i, 0), panel, depth, adds && is_direct};
            skips ? skipping(work, height, masks + i) : dense(work, height, 0, vectors);
            if (is_direct) continue;
            const auto deliver = adds ? move<true> : move<false>;
            if (out.column_stride == 1) deliver(out.at(i, j), out.row_stride, own, height, width);
            else deliver(out.at(i, j), out.column_stride, own.transposed(), width, height);
        }
    }
}

// The share of a matrix's numbers that are not 0, from a sample at fixed places.
APART float density(const Matrix& matrix, Int rows, Int columns) {
    constexpr int SAMPLES = 64;
    int found = 0;
    ROLLED for (Int n = 0; n < SAMPLES; n++)
        found += *matrix.at(n * rows / SAMPLES, (n * 40503 & 65535) * columns >> 16) != 0;
    return (float)found / SAMPLES;
}

// A way to work out a product. Its cost is an estimate for each term, in multiplications of vectors.
struct Plan {
    Matrix out, left, right;
    Int rows, columns;
    bool skips;
    float cost;
};

static Plan plan(Matrix out, Matrix left, Matrix right, Int rows, Int terms, Int columns) {
    const float vectors = count_of(columns, LANES), depth = smaller<Int>(terms, DEPTH);
    // A tile that is one vector wide waits for its loads.
    const float dense = larger(vectors, 1.5f) * rows;
    // Smaller products would not repay the sample.
    const float share = terms >= 16 && dense * terms >= 8192 ? density(left, rows, terms) : 1;
    const float masking = left.column_stride == 1 && terms >= DEPTH ? 20 : 60;
    const float for_a_panel = SPAN * SKIPPING_COST * share + 40 / depth;
    const float sparse = rows * (count_of(columns, COLUMNS) * for_a_panel + masking / depth) + vectors;
    const float packing = vectors * (right.column_stride == 1 ? 2 : 4);
    const float turning = out.column_stride == 1 ? 0 : 6 * dense / depth;
    return {out, left, right, rows, columns, sparse < dense, smaller(sparse, dense) + (packing + turning)};
}

// The result's rows are contiguous.
struct ProductArguments {
    float *out, *left, *right;
    Int rows, terms, columns, strides[3][2], part, parts;
};

EXPORT bool product(const ProductArguments* p) {
    const Matrix out = {p->out, p->strides[0][0], 1}, left = {p->left, p->strides[1][0], p->strides[1][1]};
    const Matrix right = {p->right, p->strides[2][0], p->strides[2][1]};
    const Plan straight = plan(out, left, right, p->rows, p->terms, p->columns);
    // The transposed product is quicker if it is the right matrix that has the zeros, or if that has few columns.
    const Plan turned = plan(out.transposed(), right.transposed(), left.transposed(), p->columns, p->terms, p->rows);
    const Plan& best = turned.cost < straight.cost ? turned : straight;
    const Int end = best.rows * (p->part + 1) / p->parts;
    for (Int i = best.rows * p->part / p->parts; i < end; i += BLOCK)
        for (Int k = 0; k < p->terms; k += DEPTH) {
            const Int rows = smaller<Int>(end - i, BLOCK), depth = smaller<Int>(p->terms - k, DEPTH);
            const Matrix lefts = best.left.from(i, k), rights = best.right.from(k, 0);
            multiply(best.out.from(i, 0), lefts, rights, rows, depth, best.columns, k, best.skips);
        }
    return false;
}

// Copies `count` matrices into contiguous ones.
struct TranspositionArguments {
    float *out, *source;
    Int count, stride, rows, row_stride, columns, column_stride;
};

EXPORT bool transposition(const TranspositionArguments* p) {
    for (Int n = 0; n < p->count; n++) {
        const Matrix source = {p->source + n * p->stride, p->row_stride, p->column_stride};
        move<false>(p->out + n * p->rows * p->columns, p->columns, source, p->rows, p->columns);
    }
    return false;
}
