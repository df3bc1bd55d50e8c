/* Two layers in one program, called from eight threads at once, and again in the child of a fork. */
#include <assert.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ones.h"
#include "twos.h"

enum { M = 24, N = 128, K = 256 };
static void *ones, *twos;

static void *call(void *number) {
    float x[M * K], y[M * N], value = (size_t)number;
    for (int i = 0; i < M * K; i++) x[i] = value;
    for (int turn = 0; turn < 4; turn++) {
        assert(!(turn % 2 ? twos_run(twos, x, y, M) : ones_run(ones, x, y, M)));
        for (int i = 0; i < M * N; i++) assert(y[i] == value * K * (1 + turn % 2));
    }
    return NULL;
}

int main(void) {
    pthread_t callers[8];
    int status;
    assert(!ones_load("ones.weights", &ones) && !twos_load("twos.weights", &twos));
    assert(ones_run(ones, NULL, NULL, -1) && ones_run(NULL, NULL, NULL, 0) && !ones_run(ones, NULL, NULL, 0));
    assert(!strcmp(twos_run(twos, NULL, NULL, 1LL << 31), "dim_M must be from 0 to 2147483647"));
    for (size_t i = 0; i < 8; i++) assert(!pthread_create(callers + i, NULL, call, (void *)i));
    for (size_t i = 0; i < 8; i++) pthread_join(callers[i], NULL);

    pid_t child = fork();
    call((void *)9);
    if (!child) _exit(0);
    assert(waitpid(child, &status, 0) == child && status == 0);
    return puts("all right") < 0;
}
