// What every program shares: the matrix product, and the loop that makes a program's calls. It follows elements.h.

#if defined(__AVX512F__)
constexpr int LANES = 16, WIDEST = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, WIDEST = 2;
#elif defined(__aarch64__)
constexpr int LANES = 4, WIDEST = 4;
#else
constexpr int LANES = 4, WIDEST = 2;
#endif
// A panel of the right matrix is WIDEST vectors wide and DEPTH deep, and stays in the first-level cache.
constexpr int DEPTH = 128;
// The rows of a full tile. Smaller tiles take the rows that are left at the end.
constexpr int TALLEST = 6;

typedef long long Int;
typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

struct Matrix {
    float* data;
    Int row_stride, column_stride;
    float* at(Int row, Int column) const { return data + row * row_stride + column * column_stride; }
    Matrix from(Int row, Int column) const { return {at(row, column), row_stride, column_stride}; }
};

// Tiles of different sizes may round differently, since the compiler decides for each whether to use fused multiply-adds.
template <int ROWS, int WIDTH>
static void __attribute__((noinline)) tile(Matrix out, Matrix left, const Vector* panel, Int depth, Int columns, bool adds) {
    Vector sums[ROWS][WIDTH] = {};
    for (Int k = 0; k < depth; k++)
#pragma GCC unroll 12
        for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
            for (int j = 0; j < WIDTH; j++) sums[i][j] += *left.at(i, k) * panel[k * WIDTH + j];
    if (columns == WIDTH * LANES) {
#pragma GCC unroll 12
        for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
            for (int j = 0; j < WIDTH; j++) {
                Unaligned* target = (Unaligned*)(out.data + i * out.row_stride) + j;
                *target = adds ? *target + sums[i][j] : sums[i][j];
            }
        return;
    }
    Vector spilled[ROWS][WIDTH];
#pragma GCC unroll 12
    for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
        for (int j = 0; j < WIDTH; j++) spilled[i][j] = sums[i][j];
#pragma GCC unroll 1
    for (int i = 0; i < ROWS; i++)
        for (Int j = 0; j < columns; j++) {
            float& target = out.data[i * out.row_stride + j];
            target = adds ? target + ((float*)spilled[i])[j] : ((float*)spilled[i])[j];
        }
}

// Zipping the first half of the rows with the second, log2(LANES) times over, transposes a square.
template <int FIRST, int... LANE> INLINE Vector zipped(Vector a, Vector b) {
    if constexpr (sizeof...(LANE) < LANES) {
        constexpr int next = FIRST + sizeof...(LANE) / 2;
        return zipped<FIRST, LANE..., next, next + LANES>(a, b);
    } else {
#ifdef __clang__
        return __builtin_shufflevector(a, b, LANE...);
#else
        typedef int Lanes __attribute__((vector_size(4 * LANES)));
        return __builtin_shuffle(a, b, Lanes{LANE...});
#endif
    }
}

template <int ROUNDS_LEFT> INLINE void transpose(Vector (&rows)[LANES]) {
    if constexpr (ROUNDS_LEFT > 1) {
        Vector zips[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES / 2; i++) {
            zips[2 * i] = zipped<0>(rows[i], rows[i + LANES / 2]);
            zips[2 * i + 1] = zipped<LANES / 2>(rows[i], rows[i + LANES / 2]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) rows[i] = zips[i];
        transpose<ROUNDS_LEFT / 2>(rows);
    }
}

// One vector's columns of the right matrix, into every `width`-th vector of the panel. Zeros fill it up.
static void __attribute__((noinline)) pack(Vector* panel, int width, Matrix right, Int depth, Int columns) {
    Int k = 0;
    if (columns >= LANES && right.column_stride == 1)
        for (; k < depth; k++) panel[k * width] = *(Unaligned*)right.at(k, 0);
    if (columns >= LANES && right.row_stride == 1)
        for (; k + LANES <= depth; k += LANES) {
            Vector square[LANES];
#pragma GCC unroll 16
            for (int j = 0; j < LANES; j++) square[j] = *(Unaligned*)right.at(k, j);
            transpose<LANES>(square);
#pragma GCC unroll 16
            for (int j = 0; j < LANES; j++) panel[(k + j) * width] = square[j];
        }
    for (; k < depth; k++) {
        panel[k * width] = Vector{};
        for (Int j = 0; j < columns && j < LANES; j++) ((float*)(panel + k * width))[j] = *right.at(k, j);
    }
}

template <int WIDTH> static void panels(Matrix out, Matrix left, Matrix right, Int rows, Int terms, Int columns) {
    Vector panel[DEPTH * WIDTH];
    for (Int k = 0; k < terms; k += DEPTH) {
        const Int depth = terms - k < DEPTH ? terms - k : DEPTH;
        for (int j = 0; j < WIDTH; j++) pack(panel + j, WIDTH, right.from(k, j * LANES), depth, columns - j * LANES);
        Int i = 0;
        for (; i + TALLEST <= rows; i += TALLEST)
            tile<TALLEST, WIDTH>(out.from(i, 0), left.from(i, k), panel, depth, columns, k);
        for (; i + 2 <= rows; i += 2) tile<2, WIDTH>(out.from(i, 0), left.from(i, k), panel, depth, columns, k);
        if (i < rows) tile<1, WIDTH>(out.from(i, 0), left.from(i, k), panel, depth, columns, k);
    }
}

struct ProductArguments {
    Matrix out, left, right;
    Int rows, terms, columns, part, parts;
};

// Parts meet only between full tiles. So every row goes through the same code however many there are, and threads
// change no bit.
INLINE Int first_row(Int rows, Int part, Int parts) {
    return part == parts ? rows : smaller(rows, (rows * part / parts + TALLEST / 2) / TALLEST * TALLEST);
}

EXPORT bool product(const ProductArguments* p) {
    const Int first = first_row(p->rows, p->part, p->parts), rows = first_row(p->rows, p->part + 1, p->parts) - first;
    const Matrix left = p->left.from(first, 0);
    for (Int j = 0; rows && j < p->columns;) {
        const Int rest = p->columns - j;
        const int width = rest > 3 * LANES ? WIDEST : rest > LANES ? 2 : 1;
        const auto multiply = width == 1 ? panels<1> : width == 2 ? panels<2> : panels<WIDEST>;
        multiply(p->out.from(first, j), left, p->right.from(0, j), rows, p->terms, smaller<Int>(rest, width * LANES));
        j += width * LANES;
    }
    return false;
}

struct Call {
    bool (*function)(const void*);
    const void* arguments;
    // For the first of several calls that may run at once, how many more there are.
    Int others;
};

// A helper's mailbox holds nothing, a call that waits, or a call plus 1 while the helper makes it.
constexpr int MOST_HELPERS = 1024;
static struct alignas(128) { Int content, mode; } mailboxes[MOST_HELPERS];

// How a thread rounds, and whether it flushes denormal numbers. An env may set that for the caller.
#if defined(__x86_64__)
INLINE Int float_mode() { return __builtin_ia32_stmxcsr() & ~0x3f; }
INLINE void set_float_mode(Int mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
INLINE Int float_mode() {
    Int mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
INLINE void set_float_mode(Int mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
INLINE Int float_mode() { return 0; }
INLINE void set_float_mode(Int) {}
#endif

INLINE bool replace(Int& content, Int old, Int with) {
    return __atomic_compare_exchange_n(&content, &old, with, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}

INLINE void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

// Whatever no helper has taken by then, the caller does itself. Returns whether an index was out of range.
EXPORT bool run(const Call* call, const Call* end, bool has_helpers) {
    bool failed = false;
    for (; call < end; call += 1 + call->others) {
        bool is_posted[MOST_HELPERS];
        for (Int i = 0; i < call->others; i++) {
            if (has_helpers) __atomic_store_n(&mailboxes[i].mode, float_mode(), __ATOMIC_RELAXED);
            is_posted[i] = has_helpers && replace(mailboxes[i].content, 0, (Int)(call + 1 + i));
        }
        failed |= call->function(call->arguments);
        for (Int i = 0; i < call->others; i++) {
            const Call* other = call + 1 + i;
            if (!is_posted[i] || replace(mailboxes[i].content, (Int)other, 0)) other->function(other->arguments);
            while (is_posted[i] && __atomic_load_n(&mailboxes[i].content, __ATOMIC_ACQUIRE) == (Int)other + 1) relax();
        }
    }
    return failed;
}

// Returns once it has had nothing to do for about a millisecond.
EXPORT void help(Int helper) {
    Int& content = mailboxes[helper].content;
    for (int waited = 0; waited < 40000; waited++) {
        const Int posted = __atomic_load_n(&content, __ATOMIC_ACQUIRE);
        if (posted && replace(content, posted, posted + 1)) {
            set_float_mode(__atomic_load_n(&mailboxes[helper].mode, __ATOMIC_RELAXED));
            ((const Call*)posted)->function(((const Call*)posted)->arguments);
            __atomic_store_n(&content, 0, __ATOMIC_RELEASE);
            waited = 0;
        }
        relax();
    }
}
