// Vectors of floats, and what several kernels do with them. It follows elements.h.

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

// So many consecutive floats, at any address.
template <int WIDTH> struct Run {
    typedef float Type __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));
};

typedef long long Int;
typedef unsigned long long Mask;
typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef Run<LANES>::Type Unaligned;
typedef int Integers __attribute__((vector_size(4 * LANES)));
#define APART static __attribute__((noinline, noclone))
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

constexpr int MASK_BITS = 64;

// A bit for each of MASK_BITS numbers that is not 0.
INLINE Mask mask_of(const float* numbers) {
    Mask mask = 0;
#ifdef __AVX__
    typedef Run<8>::Type Eight;
    UNROLLED for (int j = 0; j < MASK_BITS / 8; j++)
        mask |= (Mask)(unsigned)__builtin_ia32_movmskps256((Eight)(((const Eight*)numbers)[j] != 0)) << 8 * j;
#else
    UNROLLED for (int start = 0; start < MASK_BITS; start += 16) {
        Integers bits = {};
        UNROLLED for (int j = 0; j < 16; j += LANES)
            bits |= (*(const Unaligned*)(numbers + start + j) != 0) & (Integers{1, 2, 4, 8} << j);
        mask |= (Mask)(bits[0] | bits[1] | bits[2] | bits[3]) << start;
    }
#endif
    return mask;
}

// 0 times infinity or NaN is NaN, so no term with such a factor may be left out. `count` is a multiple of 16.
APART bool is_finite(const float* numbers, Int count) {
    // Only those have a size beyond the largest float's, and so reach the sign bit.
    Integers carries = {};
    _Pragma("GCC unroll 4") for (Int i = 0; i < count; i += LANES)
        carries |= ((Integers) * (const Unaligned*)(numbers + i) & 0x7fffffff) + 0x00800000;
    int all = 0;
    for (int n = 0; n < LANES; n++) all |= carries[n];
    return all >= 0;
}

// Ways to reduce two floats or two vectors to one.
struct Sum {
    template <class T> INLINE T of(T a, T b) { return a + b; }
};
struct Largest {
    template <class T> INLINE T of(T a, T b) { return (a > b) | (a != a) ? a : b; }
};
struct Smallest {
    template <class T> INLINE T of(T a, T b) { return (a < b) | (a != a) ? a : b; }
};

// Reduces COUNT numbers to WIDTH, which must divide it, in a tree of whole vectors.
template <class Way, int COUNT, int WIDTH> INLINE auto folded(const float* x) {
    typedef float Folded __attribute__((vector_size(4 * WIDTH)));
    constexpr int WIDER = WIDTH < LANES ? COUNT / (2 * WIDTH) * (2 * WIDTH) : 0, HALF = COUNT / WIDTH / 2 * WIDTH;
    if constexpr (COUNT == WIDTH) {
        return (Folded) * (const typename Run<WIDTH>::Type*)x;
    } else if constexpr (WIDER == COUNT) {
        struct Halves { Folded low, high; };
        const Halves halves = same_bits<Halves>(folded<Way, COUNT, 2 * WIDTH>(x));
        return Way::of(halves.low, halves.high);
    } else {
        constexpr int FIRST = WIDER ? WIDER : HALF;
        return Way::of(folded<Way, FIRST, WIDTH>(x), folded<Way, COUNT - FIRST, WIDTH>(x + FIRST));
    }
}
