/* What a compiler may call for a plain loop, where there is no C library. */
#include <stddef.h>

void *memset(void *to, int byte, size_t count) {
    for (volatile char *at = to; count; count--) *at++ = (char)byte;
    return to;
}

void *memmove(void *to, const void *from, size_t count) {
    volatile char *target = to;
    const char *source = from;
    for (size_t i = 0; i < count; i++) {
        const size_t at = to < from ? i : count - 1 - i;
        target[at] = source[at];
    }
    return to;
}

void *memcpy(void *to, const void *from, size_t count) { return memmove(to, from, count); }

/* Clang's unwinding tables for Arm name these, and nothing calls them. */
void __aeabi_unwind_cpp_pr0(void) {}
void __aeabi_unwind_cpp_pr1(void) {}
