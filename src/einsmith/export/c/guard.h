/* Some steps multiply zeros that the formula lacks, or skip zeros that it has. That is exact only
 * for finite numbers, so others take the formula's own steps. */

static bool es_is_finite(const es_state *state, const void *array, int64_t bytes,
                         uint64_t exponents) {
    return state->is_measuring || !array || es_all_finite(array, bytes, exponents);
}
