// Functions of single numbers. Those for float have no branch and call nothing, so loops over them are vectorised.
// Nothing is included, since reading the standard headers takes longer than compiling a program.

#if __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__)
#error "fast math gives wrong results, so $CXX must not turn it on"
#endif

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C"
#endif
#define INLINE static inline __attribute__((always_inline))

template <class To, class From> INLINE To same_bits(From x) {
    To result;
    __builtin_memcpy(&result, &x, sizeof x);
    return result;
}

template <int BYTES> struct Bits { typedef int Type; };
template <> struct Bits<8> { typedef long long Type; };

// `condition ? a : b`. A compiler turns that into branches, and then often fails to vectorise the loop.
template <class A, class B> INLINE auto pick(bool condition, A a, B b) {
    typedef decltype(a + b) T;
    typedef typename Bits<sizeof(T)>::Type Whole;
    union { T value; Whole bits; } first = {(T)a}, second = {(T)b};
    first.bits = (first.bits & -(Whole)condition) | (second.bits & ~-(Whole)condition);
    return first.value;
}

template <class T> INLINE T larger(T a, T b) { return pick((a > b) | (a != a), a, b); }
template <class T> INLINE T smaller(T a, T b) { return pick((a < b) | (a != a), a, b); }
template <class T> INLINE T flipped(T x) { return ~x; }
INLINE bool flipped(bool x) { return !x; }

// AVX2 has no conversion to a long. Adding ROUNDER leaves a small whole number in the lowest bits.
template <class To, class From> INLINE To whole_part(From x) {
    if constexpr (sizeof(To) < sizeof(long long)) return (To)x;
    constexpr double ROUNDER = 0x1.8p52;
    const double whole = __builtin_trunc(x), high = __builtin_trunc(whole * 0x1p-32), low = whole - high * 0x1p32;
    const long long zero = same_bits<long long>(ROUNDER);
    return (same_bits<long long>(high + ROUNDER) - zero) * (1LL << 32) + (same_bits<long long>(low + ROUNDER) - zero);
}

// To a signed integer, with the results for what that cannot hold.
template <class To, class From> INLINE To truncated(From x, To nan, To below, To above) {
    constexpr From LIMIT = 1ULL << (8 * sizeof(To) - 1);
    const bool fits = (x >= -LIMIT) & (x < LIMIT);
    const To whole = whole_part<To>(pick(fits, x, 0));
    return pick(fits, whole, pick(x < 0, below, pick(x > 0, above, nan)));
}

INLINE long long checked(long long index, long long size, bool& failed) {
    const bool is_outside = (index < 0) | (index >= size);
    failed |= is_outside;
    return is_outside ? 0 : index;
}

template <class T> INLINE T floor_of(T x) { return x; }
INLINE float floor_of(float x) { return __builtin_floorf(x); }
INLINE float sqrt_of(float x) { return __builtin_sqrtf(x); }
INLINE double floor_of(double x) { return __builtin_floor(x); }
INLINE double sqrt_of(double x) { return __builtin_sqrt(x); }
INLINE double exp_of(double x) { return __builtin_exp(x); }
INLINE double expm1_of(double x) { return __builtin_expm1(x); }
INLINE double tanh_of(double x) { return __builtin_tanh(x); }

// log(2) in two pieces, of which the first is short enough for its multiples to be exact.
constexpr float LOG_2_HIGH = 0.693359375f, LOG_2_LOW = -2.12194440e-4f;

INLINE float power_of_two(int n) { return same_bits<float>((n + 127) << 23); }

// Writes x as n log(2) + r, and gives exp(r) - 1 from its Taylor series.
INLINE float reduced_expm1(float x, int& n) {
    // Adding this rounds to a whole number, which is then in the lowest bits.
    constexpr float ROUNDER = 12582912.f;
    const float shifted = x * 1.44269504f + ROUNDER, whole = shifted - ROUNDER;
    const float r = x - whole * LOG_2_HIGH - whole * LOG_2_LOW;
    n = same_bits<int>(shifted) - same_bits<int>(ROUNDER);
    return r + r * r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040))))));
}

INLINE float exp_of(float x) {
    int n;
    const float rest = reduced_expm1(pick(x < -104.f, -104.f, pick(x > 89.f, 89.f, x)), n);
    // In two halves, since 2 ** n itself may be out of range.
    return (1 + rest) * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

INLINE float expm1_of(float x) {
    int n;
    const float rest = reduced_expm1(pick(x < -20.f, -20.f, pick(x > 89.f, 89.f, x)), n), half = power_of_two(n - 1);
    return pick(n == 0, rest, 2 * (half * rest + (half - 0.5f)));
}

INLINE float tanh_of(float x) {
    const float size = __builtin_fabsf(x);
    int n;
    const float rest = reduced_expm1(pick(size > 10.f, 20.f, 2 * size), n), scale = power_of_two(n);
    const float grown = scale * rest + (scale - 1);
    return __builtin_copysignf(grown / (grown + 2), x);
}

template <class T> INLINE T log_unless_special(T x, T result) {
    constexpr T INFINITE = __builtin_inf(), UNDEFINED = __builtin_nan("");
    return pick(x == 0, -INFINITE, pick(x < 0, UNDEFINED, pick(x < INFINITE, result, x)));
}

INLINE float log_of(float x) {
    const bool is_denormal = x < 1.17549435e-38f;
    const int bits = same_bits<int>(pick(is_denormal, x * 16777216.f, x));
    // x is m times 2 ** n, with m within a factor of root 2 of 1. Then log(m) is 2 atanh(s).
    const int n = (int)((unsigned)bits - 0x3f3504f3u) >> 23;
    const float m = same_bits<float>((unsigned)bits - ((unsigned)n << 23)), s = (m - 1) / (m + 1), q = s * s;
    const float whole = n - pick(is_denormal, 24.f, 0.f);
    const float series = 2 * s + 2 * s * q * (1.f / 3 + q * (1.f / 5 + q * (1.f / 7 + q * (1.f / 9))));
    return log_unless_special(x, whole * LOG_2_HIGH + (whole * LOG_2_LOW + series));
}

// The normaliser takes this of every observation.
INLINE double log_of(double x) {
    typedef unsigned long long Whole;
    const bool is_denormal = x < 0x1p-1022;
    const Whole bits = same_bits<Whole>(pick(is_denormal, x * 0x1p54, x)), ONE = 1023ULL << 52;
    // As above, but n is kept positive and read from a mantissa, since AVX2 cannot shift or convert a signed long.
    const Whole n = (bits + (ONE - 0x3fe6a09e667f3bcdULL)) >> 52;
    const double m = same_bits<double>(bits + ONE - (n << 52)), s = (m - 1) / (m + 1), q = s * s;
    const double bias = pick(is_denormal, 0x1p52 + 1023 + 54, 0x1p52 + 1023);
    const double whole = same_bits<double>(same_bits<Whole>(0x1p52) | n) - bias;
    const double last = 1. / 11 + q * (1. / 13 + q * (1. / 15 + q * (1. / 17 + q * (1. / 19 + q * (1. / 21)))));
    const double series = 2 * s + 2 * s * q * (1. / 3 + q * (1. / 5 + q * (1. / 7 + q * (1. / 9 + q * last))));
    return log_unless_special(x, whole * 0x1.62e42fefa39efp-1 + series);
}

template <class T> INLINE T log1p_of(T x) {
    // The quotient takes back what rounding did to the sum.
    const T sum = 1 + x;
    return pick((sum == 1) | (x == (T)__builtin_inf()), x, log_of(sum) * (x / (sum - 1)));
}
