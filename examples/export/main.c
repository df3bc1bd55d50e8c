/* Runs the layer that export.py writes. */
#include "layer.h"

enum { ROWS = 8, K = 512, N = 256 };

int main(int count, char **words) {
    static float x[ROWS * K], y[ROWS * N];
    for (int i = 0; i < ROWS * K; i++) x[i] = i % 7 - 3;

    void *weights;
    const char *error = layer_load(count > 1 ? words[1] : "layer.weights", &weights);
    if (!error) error = layer_run(weights, x, y, ROWS);
    free(weights);
    if (error) {
        fprintf(stderr, "%s\n", error);
        return 1;
    }

    double sum = 0;
    for (int i = 0; i < ROWS * N; i++) sum += y[i];
    printf("the outputs sum to %.1f\n", sum);
    return 0;
}
