/* What the emulated driver keeps in a CUtensorMap. Elements have two bytes. */
#pragma once

struct TiledMap {
    const char *start;
    unsigned long long extents[5], strides[5];
    unsigned box[5];
};
static_assert(sizeof(TiledMap) <= 128);
