/* Runs the model for ever, on bytes that the simulator feeds through the spare I/O registers. */
#include <avr/io.h>

#include "model.h"

static model_input_t input[MODEL_INPUT_SIZE];
static model_output_t output[MODEL_OUTPUT_SIZE];

int main(void) {
    for (;;) {
        for (unsigned i = 0; i < sizeof input; i++) ((uint8_t *)input)[i] = GPIOR1;
        GPIOR0 = 1;
        __asm__ volatile("" : : "r"(input) : "memory");
        model_run(input, output);
        __asm__ volatile("" : : "r"(output) : "memory");
        GPIOR0 = 0;
        for (unsigned i = 0; i < sizeof output; i++) GPIOR2 = ((uint8_t *)output)[i];
    }
}
