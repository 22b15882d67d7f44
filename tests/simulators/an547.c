/* Runs a model on QEMU's Cortex-M55 board, from the file "rows" to the file "results", which ends
 * with the stack's depth. Everything is in `reset`, so that a trace can tell it from the model. */
#include "model.h"

enum { OPEN = 1, WRITE = 5, READ = 6, EXIT = 24, SUCCESS = 0x20026, PAINTED = 4096, PAINT = 0xa5 };

/* This is Arm's semihosting. */
static inline __attribute__((always_inline)) uintptr_t ask_host(int call, uintptr_t a, uintptr_t b, uintptr_t c) {
    const uintptr_t block[] = {a, b, c};
    register uintptr_t r0 __asm__("r0") = call, r1 __asm__("r1") = call == EXIT ? a : (uintptr_t)block;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1), "m"(block) : "memory");
    return r0;
}

void reset(void) {
    *(volatile uint32_t *)0xe000ed88 = 0xf << 20; /* This enables Helium. */
    __asm__ volatile("isb" : : : "memory");
    const uintptr_t rows = ask_host(OPEN, (uintptr_t) "rows", 1, 4);
    const uintptr_t results = ask_host(OPEN, (uintptr_t) "results", 5, 7);
#ifdef MODEL_IN_PLACE
    model_input_t *input = model_input();
    model_output_t *output = model_output();
#else
    static model_input_t input[MODEL_INPUT_SIZE];
    static model_output_t output[MODEL_OUTPUT_SIZE];
#endif
    volatile uint8_t *stack;
    __asm__ volatile("mov %0, sp" : "=r"(stack));
    for (int i = 1; i <= PAINTED; i++) stack[-i] = PAINT;
    while (!ask_host(READ, rows, (uintptr_t)input, MODEL_INPUT_SIZE * sizeof *input)) {
#ifdef MODEL_IN_PLACE
        model_run_in_place();
#else
        model_run(input, output);
#endif
        ask_host(WRITE, results, (uintptr_t)output, MODEL_OUTPUT_SIZE * sizeof *output);
    }
    int32_t depth = PAINTED;
    while (depth && stack[-depth] == PAINT) depth--;
    ask_host(WRITE, results, (uintptr_t)&depth, sizeof depth);
    ask_host(EXIT, SUCCESS, 0, 0);
}

__attribute__((section(".vectors"), used)) const struct {
    uintptr_t stack;
    void (*entry)(void);
} vectors = {0x70800000, reset};
