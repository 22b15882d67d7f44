/* Runs the model for ever, on bytes that the simulator feeds through the spare I/O registers. */
#include <avr/io.h>

#include "model.h"

#ifdef MODEL_IN_PLACE
#define input (*(model_input_t(*)[MODEL_INPUT_SIZE])model_input())
#define output (*(model_output_t(*)[MODEL_OUTPUT_SIZE])model_output())
#define RUN() model_run_in_place()
#else
static model_input_t input[MODEL_INPUT_SIZE];
static model_output_t output[MODEL_OUTPUT_SIZE];
#define RUN() model_run(input, output)
#endif

int main(void) {
    for (;;) {
        for (unsigned i = 0; i < sizeof input; i++) ((uint8_t *)input)[i] = GPIOR1;
        GPIOR0 = 1;
        __asm__ volatile("" : : "r"(input) : "memory");
        RUN();
        __asm__ volatile("" : : "r"(output) : "memory");
        GPIOR0 = 0;
        for (unsigned i = 0; i < sizeof output; i++) GPIOR2 = ((uint8_t *)output)[i];
    }
}
