/* A small classifier and its Adam optimizer. It knows nothing of checkpoints. */
#ifndef EXAMPLE_NETWORK_H
#define EXAMPLE_NETWORK_H

#include <stdint.h>

#define NETWORK_LAYERS 3

typedef struct layer {
    uint64_t shape[2]; /* inputs, outputs */
    /* These three have that shape, and carry over from step to step. */
    float *weight;
    float *first_moment;
    float *second_moment;
    /* These are rewritten by every step: a row of outputs for each example of the batch. */
    float *output;
    float *output_gradient;
} layer;

typedef struct network {
    layer layers[NETWORK_LAYERS];
    uint64_t random_state; /* draws the batches, so it carries over too */
} network;

/* Always starts from the same weights. Exits if memory runs out. */
void network_init(network *net);

/* Trains on one batch and returns its loss. Steps count from 1. */
float network_step(network *net, int64_t step);

void network_free(network *net);

#endif
