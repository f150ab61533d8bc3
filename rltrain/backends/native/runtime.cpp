// The loop that makes a program's calls, and the helpers that take a share of them. It follows vectors.h.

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

struct Table {
    const Call *calls, *end;
    Int has_helpers;
};

// Whatever no helper has taken by then, the caller does itself. Returns whether an index was out of range.
EXPORT bool run(const Table* table) {
    const bool has_helpers = table->has_helpers;
    bool failed = false;
    for (const Call* call = table->calls; call < table->end; call += 1 + call->others) {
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
