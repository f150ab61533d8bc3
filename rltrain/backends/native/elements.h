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

template <class T> INLINE T larger(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <class T> INLINE T smaller(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T> INLINE T flipped(T x) { return ~x; }
INLINE bool flipped(bool x) { return !x; }

// To a signed integer, with the results for what that cannot hold.
template <class To, class From> INLINE To truncated(From x, To nan, To below, To above) {
    constexpr From LIMIT = 1ULL << (8 * sizeof(To) - 1);
    const bool fits = (x >= -LIMIT) & (x < LIMIT);
    const To whole = (To)(fits ? x : 0);
    return fits ? whole : x < 0 ? below : x > 0 ? above : nan;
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
INLINE double log_of(double x) { return __builtin_log(x); }
INLINE double log1p_of(double x) { return __builtin_log1p(x); }
INLINE double tanh_of(double x) { return __builtin_tanh(x); }

template <class To, class From> INLINE To same_bits(From x) {
    To result;
    __builtin_memcpy(&result, &x, sizeof x);
    return result;
}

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
    const float rest = reduced_expm1(x < -104.f ? -104.f : x > 89.f ? 89.f : x, n);
    // In two halves, since 2 ** n itself may be out of range.
    return (1 + rest) * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

INLINE float expm1_of(float x) {
    int n;
    const float rest = reduced_expm1(x < -20.f ? -20.f : x > 89.f ? 89.f : x, n), half = power_of_two(n - 1);
    return n == 0 ? rest : 2 * (half * rest + (half - 0.5f));
}

INLINE float tanh_of(float x) {
    const float size = __builtin_fabsf(x);
    int n;
    const float rest = reduced_expm1(size > 10.f ? 20.f : 2 * size, n), scale = power_of_two(n);
    const float grown = scale * rest + (scale - 1);
    return __builtin_copysignf(grown / (grown + 2), x);
}

INLINE float log_of(float x) {
    const bool is_denormal = x < 1.17549435e-38f;
    const int bits = same_bits<int>(is_denormal ? x * 16777216.f : x);
    // x is m times 2 ** n, with m within a factor of root 2 of 1. Then log(m) is 2 atanh(s).
    const int n = (int)((unsigned)bits - 0x3f3504f3u) >> 23;
    const float m = same_bits<float>((unsigned)bits - ((unsigned)n << 23)), s = (m - 1) / (m + 1), q = s * s;
    const float whole = n - (is_denormal ? 24.f : 0.f);
    const float series = 2 * s + 2 * s * q * (1.f / 3 + q * (1.f / 5 + q * (1.f / 7 + q * (1.f / 9))));
    const float result = whole * LOG_2_HIGH + (whole * LOG_2_LOW + series);
    return x == 0 ? -__builtin_inff() : x < 0 ? __builtin_nanf("") : x < __builtin_inff() ? result : x;
}

INLINE float log1p_of(float x) {
    // The quotient takes back what rounding did to the sum.
    const float sum = 1 + x;
    return (sum == 1) | (x == __builtin_inff()) ? x : log_of(sum) * (x / (sum - 1));
}
