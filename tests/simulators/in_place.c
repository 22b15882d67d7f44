/* Tells the simulator where a model that runs in place has its entry, its input and its output. */
#include "model.h"

void locate(uintptr_t *addresses) {
    addresses[0] = (uintptr_t)model_run_in_place;
    addresses[1] = (uintptr_t)model_input();
    addresses[2] = (uintptr_t)model_output();
}
