/* Runs real AMX instructions on a CPU that lacks them: each traps, and is carried out here as Intel's manual says.
 *
 * It shares nothing with gemmc's own emulation. Whatever would fault on the hardware aborts.
 * At exit it prints how many times tiles were configured, released and multiplied.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

typedef union { uint8_t bytes[64]; uint16_t halves[32]; int32_t integers[16]; float floats[16]; } Row;
typedef struct { uint8_t palette, start_row, reserved[14]; uint16_t width[16]; uint8_t height[16]; } Config;

static _Thread_local Config config;
static _Thread_local Row tiles[8][16];
static _Atomic long configured, released, multiplied;

static void configure(const void *memory) {
    memcpy(&config, memory, sizeof config);
    assert(config.palette == 1 && config.start_row == 0 && !memcmp(config.reserved, (char[14]){0}, 14));
    for (int t = 0; t < 16; t++) {
        assert(config.width[t] <= (t < 8 ? 64 : 0) && config.height[t] <= (t < 8 ? 16 : 0));
        assert(!config.width[t] == !config.height[t]);
    }
    memset(tiles, 0, sizeof tiles);
    configured++;
}

static Row *tile(int t) {
    assert(config.palette == 1 && t < 8 && config.height[t] && config.width[t] % 4 == 0);
    return tiles[t];
}

static float flush(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }
static float widen(uint16_t x) { return flush((union { uint32_t bits; float number; }){(uint32_t)x << 16}.number); }

/* `prefix` tells the integer forms apart: its high bit is set if a is signed, and its low bit if b is. */
static void multiply(int is_float, int prefix, int tc, int ta, int tb) {
    Row *c = tile(tc), *a = tile(ta), *b = tile(tb);
    assert(tc != ta && tc != tb && ta != tb);
    assert(config.height[tc] == config.height[ta] && config.width[tc] == config.width[tb]);
    assert(config.width[ta] / 4 == config.height[tb]);
    for (int m = 0; m < config.height[tc]; m++)
        for (int n = 0; n < config.width[tc] / 4; n++) {
            float sums[2] = {0, 0};
            for (int k = 0; k < config.height[tb]; k++)
                for (int i = 0; i < (is_float ? 2 : 4); i++)
                    if (is_float) {
                        sums[i] = flush(fmaf(widen(a[m].halves[2 * k + i]), widen(b[k].halves[2 * n + i]), sums[i]));
                    } else {
                        uint8_t x = a[m].bytes[4 * k + i], y = b[k].bytes[4 * n + i];
                        c[m].integers[n] += (prefix & 2 ? (int8_t)x : x) * (prefix & 1 ? (int8_t)y : y);
                    }
            if (is_float) c[m].floats[n] = flush(flush(c[m].floats[n]) + flush(sums[0] + sums[1]));
        }
    multiplied++;
}

static void on_illegal_instruction(int signal, siginfo_t *info, void *context) {
    static const int order[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *code = (const uint8_t *)registers[REG_RIP], *next = code + 5;
    (void)signal, (void)info;
    assert(code[0] == 0xC4 && (code[1] & 31) == 2);
    int prefix = code[2] & 3, opcode = code[3], mod = code[4] >> 6, t = code[4] >> 3 & 7, base = code[4] & 7;

    char *address = NULL;
    int64_t stride = 0;
    if (mod != 3) {
        if (base == 4) {
            int sib = *next++, index = (sib >> 3 & 7) | (~code[1] >> 3 & 8);
            stride = index == 4 ? 0 : registers[order[index]] << (sib >> 6);
            base = sib & 7;
        }
        assert(mod != 0 || base != 5);
        int32_t offset = mod == 1 ? (int8_t)*next : 0;
        if (mod == 2) memcpy(&offset, next, 4);
        next += mod * mod;
        address = (char *)registers[order[base | (~code[1] >> 2 & 8)]] + offset;
    }

    if (opcode == 0x49 && prefix == 0 && address) {
        configure(address + stride);
    } else if (opcode == 0x49 && prefix == 0) {
        config.palette = 0;
        released++;
    } else if (opcode == 0x49 && prefix == 3) {
        memset(tile(t), 0, sizeof tiles[t]);
    } else if (opcode == 0x4B && prefix == 3) {
        memset(tile(t), 0, sizeof tiles[t]);
        for (int row = 0; row < config.height[t]; row++) memcpy(tile(t) + row, address + row * stride, config.width[t]);
    } else if (opcode == 0x4B && prefix == 2) {
        for (int row = 0; row < config.height[t]; row++) memcpy(address + row * stride, tile(t) + row, config.width[t]);
    } else {
        assert(opcode == 0x5E || (opcode == 0x5C && prefix == 2));
        multiply(opcode == 0x5C, prefix, t, base, ~code[2] >> 3 & 15);
    }
    registers[REG_RIP] = (greg_t)next;
}

__attribute__((constructor)) static void install(void) {
    struct sigaction action = {.sa_sigaction = on_illegal_instruction, .sa_flags = SA_SIGINFO};
    sigaction(SIGILL, &action, NULL);
}

__attribute__((destructor)) static void report(void) { fprintf(stderr, "%ld %ld %ld", configured, released, multiplied); }
