/* Batch norm in training. A channel is normalised while its statistics have left it in cache. */
#include "kernels/functions.h"

#define WIDE_LANES (VECTOR_BYTES / 8)

typedef double doubles __attribute__((vector_size(VECTOR_BYTES)));

typedef struct {
    int64_t batch, channels, points; /* An image has so many points in each channel. */
    double eps;
} norm_plan;

typedef struct {
    const real *x, *weight, *bias; /* The last two may be NULL, and so may the next two. */
    real *running_mean, *running_variance;
    const double *momentum;
    real *y, *mean, *inverse_deviation;
} norm_arrays;

typedef struct {
    double mean, variance;
} moments;

/* Sums run in float64. Taking them about a pivot near the mean keeps the variance's digits. */
INLINE moments moments_about(double pivot, const norm_plan *p, const real *x) {
    enum { CHAINS = 4 };
    const int64_t points = p->points, pitch = p->channels * points;
    doubles sums[CHAINS] = {{0}}, squares[CHAINS] = {{0}};
    double sum = 0, square = 0;
    for (int64_t image = 0; image < p->batch; image++, x += pitch) {
        int64_t at = 0;
        for (; at + CHAINS * WIDE_LANES <= points; at += CHAINS * WIDE_LANES) {
            __builtin_prefetch((const void *)((uintptr_t)(x + at) + pitch * REAL_BYTES));
            UNROLL for (int chain = 0; chain < CHAINS; chain++) {
                doubles value = {0};
                UNROLL for (int lane = 0; lane < WIDE_LANES; lane++) {
                    value[lane] = x[at + chain * WIDE_LANES + lane];
                }
                value -= pivot;
                sums[chain] += value, squares[chain] += value * value;
            }
        }
        for (; at < points; at++) sum += x[at] - pivot, square += (x[at] - pivot) * (x[at] - pivot);
    }
    UNROLL for (int chain = 0; chain < CHAINS; chain++) {
        for (int lane = 0; lane < WIDE_LANES; lane++)
            sum += sums[chain][lane], square += squares[chain][lane];
    }
    const double count = (double)(p->batch * points), shift = sum / count;
    const double variance = square / count - shift * shift;
    return (moments){pivot + shift, variance < 0 ? 0 : variance};
}

INLINE double finite_or_zero(double x) { return x - x == 0 ? x : 0; }

INLINE void update_running(real *running, int64_t channel, double value, double momentum) {
    if (running) running[channel] = (real)(momentum * value + (1 - momentum) * running[channel]);
}

/* Returns how many elements the channel has. */
NOINLINE int64_t normalise_channel(const norm_plan *p, const norm_arrays *data, int64_t channel) {
    const int64_t points = p->points, pitch = p->channels * points, count = p->batch * points;
    const real *restrict x = data->x + channel * points;
    real *restrict y = data->y + channel * points;
    moments own = moments_about(finite_or_zero(x[0]), p, x);
    /* Values of float64 leave the sums no digits to spare, so they need the better pivot. */
    if (REAL_BYTES == 8) own = moments_about(finite_or_zero(own.mean), p, x);

    const real mean = data->mean[channel] = (real)own.mean;
    const real inverse = 1 / square_root(splat_real((real)(own.variance + p->eps)))[0];
    data->inverse_deviation[channel] = inverse;
    update_running(data->running_mean, channel, own.mean, *data->momentum);
    update_running(data->running_variance, channel, own.variance * count / (count - 1),
                   *data->momentum);

    const real scale = data->weight ? inverse * data->weight[channel] : inverse;
    const real bias = data->bias ? data->bias[channel] : 0;
    for (int64_t image = 0; image < p->batch; image++, x += pitch, y += pitch) {
        KEEP_LOOP for (int64_t at = 0; at < points; at++) y[at] = (x[at] - mean) * scale + bias;
    }
    return count;
}
