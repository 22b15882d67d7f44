/* Describes a tensor to TMA, with no need to link the driver. */
TensorMap encoded_map(const void *tensor, CUtensorMapDataType type, const cuuint64_t (&extents)[5],
                      const cuuint64_t (&strides)[4], const cuuint32_t (&box)[5], es_state *state) {
    TensorMap map = {};
    void *encode = nullptr;
    if (state->error) return map;
    state->error = cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000,
                                                    cudaEnableDefault);
    if (!state->error && !encode) state->error = cudaErrorNotSupported;
    if (state->error) return map;

    const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
    CUtensorMap encoded;
    const CUresult failure = ((decltype(&cuTensorMapEncodeTiled))encode)(
        &encoded, type, 5, (void *)tensor, extents, strides, box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (failure) state->error = cudaErrorInvalidValue;
    else memcpy(&map, &encoded, sizeof map);
    return map;
}
