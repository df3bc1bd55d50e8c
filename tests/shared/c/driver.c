/* Runs an exported layer once: driver WEIGHTS INPUTS TENSORS BYTES... SIZES...
 *
 * The inputs come from standard input, and all tensors go to standard output. Every tensor, the
 * weights and the workspace end where an unmapped page begins. A small call is made again with the
 * page before them. The compiler's command line defines TENSORS and SIZES as lists of arguments.
 */
#include <assert.h>
#include <sys/mman.h>
#include <unistd.h>

#include "layer.h"

static void *guarded(size_t bytes, int at_start) {
    size_t page = sysconf(_SC_PAGESIZE), room = (bytes + page - 1) / page * page;
    char *memory = mmap(NULL, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert(memory != MAP_FAILED && (!room || mprotect(memory + page, room, PROT_READ | PROT_WRITE) == 0));
    return memset(memory + page + (at_start ? 0 : room - bytes), 0xFF, bytes); /* NaN, in any float */
}

int main(int count, char **words) {
    int inputs = atoi(words[2]), tensors = atoi(words[3]);
    int64_t bytes[64], *s = bytes + tensors, total = 0;
    for (int i = 4; i < count; i++) total += bytes[i - 4] = atoll(words[i]);
    (void)s;

    FILE *file = fopen(words[1], "rb");
    assert(file && fseek(file, 0, SEEK_END) == 0);
    size_t length = ftell(file);
    void *weights = guarded(length, 0), *first[64], *t[64];
    rewind(file);
    assert(fread(weights, 1, length, file) == length);
#ifndef TRAP_TILES
    assert(!layer_check_cpu());
#endif

    for (int again = 0; again <= (total < 1 << 15); again++) {
        for (int i = 0; i < tensors; i++) {
            t[i] = guarded(bytes[i], again);
            if (!again) first[i] = t[i];
            if (i < inputs && again) memcpy(t[i], first[i], bytes[i]);
            else if (i < inputs) assert(fread(t[i], 1, bytes[i], stdin) == (size_t)bytes[i]);
        }
        void *workspace = guarded(layer_workspace_bytes(SIZES), again);
        const char *fault = layer_run_with(weights, TENSORS, workspace, gemmc_parallel_for);
        if (fault) return fputs(fault, stderr), 3;
        for (int i = inputs; i < tensors; i++) assert(memcmp(t[i], first[i], bytes[i]) == 0);
    }
    for (int i = 0; i < tensors; i++) fwrite(t[i], 1, bytes[i], stdout);
    return 0;
}
