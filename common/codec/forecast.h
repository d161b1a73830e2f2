/* Cheap forecasts of how a block or plane will compress. A wrong one costs size or time only. */
#ifndef CKPTD_CODEC_FORECAST_H
#define CKPTD_CODEC_FORECAST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The shares are of the plane's raw size. */
typedef struct plane_forecast {
    bool one_value;      /* the sample has no other, though the plane may */
    float entropy_share; /* once entropy-coded */
    float runs_share;    /* once its runs are taken out */
} plane_forecast;

plane_forecast forecast_plane(const uint8_t *plane, size_t count);

/* How often each value occurs in a sample of a few thousand bytes, or in all of a short plane. */
void forecast_values(const uint8_t *plane, size_t count, uint32_t counts[256]);

/* Whether both signs are common among `count` numbers of `width` bytes. */
bool forecast_has_both_signs(const uint8_t *numbers, size_t count, size_t width);

#endif
