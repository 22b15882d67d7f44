/* The fused kernel's sums wait in a tile in the inner caches. Each split of the indices into rows
 * and columns has its own tables of that tile, so regrouping the sums costs nothing more. */
#include "kernels/tables.h"

typedef struct {
    char *sums;
    const int64_t *rows;
    const vector_ref *columns;
    bool resumes;
} destination;

INLINE void write_back(const int mr, const int nv, destination *to, int64_t row,
                       int64_t first_vector, vec sums[]) {
    char *columns[MAX_NV];
    UNROLL for (int v = 0; v < nv; v++) columns[v] = to->sums + to->columns[first_vector + v].start;
    const int64_t *rows = to->rows + row;
    const bool resumes = to->resumes;
    UNROLL for (int r = 0; r < mr; r++) {
        const int64_t offset = rows[r];
        UNROLL for (int v = 0; v < nv; v++) {
            vec *at = (vec *)(columns[v] + offset);
            *at = resumes ? *at + sums[v * mr + r] : sums[v * mr + r];
        }
    }
}
