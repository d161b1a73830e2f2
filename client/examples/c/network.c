/* The task is to tell which of sixteen patterns is hidden in a noisy input. */
#include "network.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INPUTS = 256, HIDDEN = 1280, CLASSES = 16, BATCH = 16 };

#define NOISE 1.5F
#define LEARNING_RATE 5e-4F
#define BETA1 0.9F
#define BETA2 0.999F
#define EPSILON 1e-8F

/* SplitMix64. */
static uint64_t random_bits(uint64_t *state)
{
    uint64_t bits = *state += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 31;
}

/* Uniform in [-1, 1). */
static float random_float(uint64_t *state)
{
    return (float)(random_bits(state) >> 40) * 0x1p-23F - 1;
}

static float *zeros(size_t count)
{
    float *values = calloc(count, sizeof *values);
    if (values == NULL) {
        fputs("out of memory\n", stderr);
        exit(1);
    }
    return values;
}

void network_init(network *net)
{
    static const size_t widths[NETWORK_LAYERS + 1] = {INPUTS, HIDDEN, HIDDEN, CLASSES};
    net->random_state = 2024;
    for (size_t l = 0; l < NETWORK_LAYERS; l++) {
        const size_t inputs = widths[l], outputs = widths[l + 1];
        net->layers[l] = (layer){
            .shape = {inputs, outputs},
            .weight = zeros(inputs * outputs),
            .first_moment = zeros(inputs * outputs),
            .second_moment = zeros(inputs * outputs),
            .output = zeros(BATCH * outputs),
            .output_gradient = zeros(BATCH * outputs),
        };
        const float scale = sqrtf(3 / (float)inputs);
        for (size_t i = 0; i < inputs * outputs; i++) {
            net->layers[l].weight[i] = scale * random_float(&net->random_state);
        }
    }
}

void network_free(network *net)
{
    for (size_t l = 0; l < NETWORK_LAYERS; l++) {
        free(net->layers[l].weight);
        free(net->layers[l].first_moment);
        free(net->layers[l].second_moment);
        free(net->layers[l].output);
        free(net->layers[l].output_gradient);
    }
}

static void draw_batch(uint64_t *random_state, float *batch, size_t *labels)
{
    for (size_t b = 0; b < BATCH; b++) {
        labels[b] = random_bits(random_state) % CLASSES;
        uint64_t pattern = labels[b];
        for (size_t i = 0; i < INPUTS; i++) {
            batch[b * INPUTS + i] = random_float(&pattern) + NOISE * random_float(random_state);
        }
    }
}

static void add_scaled(float *restrict sum, const float *restrict values, float scale, size_t count)
{
    for (size_t i = 0; scale != 0 && i < count; i++) {
        sum[i] += scale * values[i];
    }
}

static float dot(const float *a, const float *b, size_t count)
{
    float sum = 0;
    for (size_t i = 0; i < count; i++) {
        sum += a[i] * b[i];
    }
    return sum;
}

static void forward(layer *current, const float *input)
{
    const size_t inputs = current->shape[0], outputs = current->shape[1];
    memset(current->output, 0, BATCH * outputs * sizeof(float));
    for (size_t i = 0; i < inputs; i++) {
        for (size_t b = 0; b < BATCH; b++) {
            add_scaled(current->output + b * outputs, current->weight + i * outputs,
                       input[b * inputs + i], outputs);
        }
    }
}

static void rectify(layer *current)
{
    for (size_t i = 0; i < BATCH * current->shape[1]; i++) {
        current->output[i] = fmaxf(current->output[i], 0);
    }
}

/* Returns the mean loss, and sets the last layer's gradient. */
static float cross_entropy(layer *last, const size_t *labels)
{
    float loss = 0;
    for (size_t b = 0; b < BATCH; b++) {
        const float *logits = last->output + b * CLASSES;
        float total = 0;
        for (size_t c = 0; c < CLASSES; c++) {
            total += expf(logits[c]);
        }
        for (size_t c = 0; c < CLASSES; c++) {
            const float target = c == labels[b] ? 1 : 0;
            last->output_gradient[b * CLASSES + c] = (expf(logits[c]) / total - target) / BATCH;
        }
        loss += (logf(total) - logits[labels[b]]) / BATCH;
    }
    return loss;
}

static void backward(const layer *current, layer *below)
{
    const size_t inputs = current->shape[0], outputs = current->shape[1];
    for (size_t i = 0; i < inputs; i++) {
        for (size_t b = 0; b < BATCH; b++) {
            const size_t at = b * inputs + i;
            below->output_gradient[at] = 0;
            if (below->output[at] > 0) {
                below->output_gradient[at] = dot(current->weight + i * outputs,
                                                 current->output_gradient + b * outputs, outputs);
            }
        }
    }
}

static void adam_update(layer *current, const float *input, int64_t step)
{
    const size_t inputs = current->shape[0], outputs = current->shape[1];
    const float rate =
        LEARNING_RATE * sqrtf(1 - powf(BETA2, (float)step)) / (1 - powf(BETA1, (float)step));
    for (size_t i = 0; i < inputs; i++) {
        float gradient[HIDDEN] = {0};
        for (size_t b = 0; b < BATCH; b++) {
            add_scaled(gradient, current->output_gradient + b * outputs, input[b * inputs + i],
                       outputs);
        }
        float *weight = current->weight + i * outputs;
        float *first = current->first_moment + i * outputs;
        float *second = current->second_moment + i * outputs;
        for (size_t o = 0; o < outputs; o++) {
            first[o] = BETA1 * first[o] + (1 - BETA1) * gradient[o];
            second[o] = BETA2 * second[o] + (1 - BETA2) * gradient[o] * gradient[o];
            weight[o] -= rate * first[o] / (sqrtf(second[o]) + EPSILON);
        }
    }
}

float network_step(network *net, int64_t step)
{
    float batch[BATCH * INPUTS];
    size_t labels[BATCH];
    layer *layers = net->layers;
    draw_batch(&net->random_state, batch, labels);

    forward(&layers[0], batch);
    for (size_t l = 1; l < NETWORK_LAYERS; l++) {
        rectify(&layers[l - 1]);
        forward(&layers[l], layers[l - 1].output);
    }
    const float loss = cross_entropy(&layers[NETWORK_LAYERS - 1], labels);
    for (size_t l = NETWORK_LAYERS - 1; l > 0; l--) {
        backward(&layers[l], &layers[l - 1]);
        adam_update(&layers[l], layers[l - 1].output, step);
    }
    adam_update(&layers[0], batch, step);
    return loss;
}
