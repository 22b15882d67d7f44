/* What the emulated driver keeps in a CUtensorMap. */
#pragma once

struct TiledMap {
    const char *start;
    bool rounds_to_tf32;
    unsigned long long extents[5], strides[5]; /* The first stride is the element's size. */
    unsigned box[5];
};
static_assert(sizeof(TiledMap) <= 128);
