"""Stores llama.cpp's logits for the models of tests/shared/gguf_decoders.py, in floats and quantized.

PYTHONPATH=tests/shared python tests/stored/write_llama_cpp_logits.py PREFIX

PREFIX has llama.cpp's include/ and lib/, as `cmake --install` leaves them.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from gguf_decoders import DECODERS, LOGITS, TOKENS, VOCABULARY, write_decoder

# In C, since the layout of the parameters changes from one release to the next.
PROGRAM = r"""
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **words) {
    llama_backend_init();
    struct llama_model_params loading = llama_model_default_params();
    loading.n_gpu_layers = 0;
    struct llama_model *model = llama_model_load_from_file(words[1], loading);
    if (!model) return 1;
    struct llama_context_params options = llama_context_default_params();
    options.n_ctx = 256;
    options.n_threads = options.n_threads_batch = 1;
    options.type_k = options.type_v = GGML_TYPE_F32;
    options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = llama_init_from_model(model, options);
    if (!context) return 1;
    for (int at = 2; at < count; at++) {
        llama_token token = atoi(words[at]);
        if (llama_decode(context, llama_batch_get_one(&token, 1))) return 1;
        fwrite(llama_get_logits(context), sizeof(float), llama_vocab_n_tokens(llama_model_get_vocab(model)), stdout);
    }
}
"""


def built(prefix, folder):
    libraries = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lllama"]
    command = ["cc", "-w", "-xc", "-", f"-I{prefix}/include", *libraries, "-o", folder / "logits"]
    subprocess.run(command, input=PROGRAM.encode(), check=True)
    return folder / "logits"


def logits(program, path):
    run = subprocess.run([program, path, *map(str, TOKENS)], capture_output=True)
    if run.returncode:
        sys.exit(run.stderr.decode()[-2000:])
    return np.frombuffer(run.stdout, np.float32).reshape(len(TOKENS), VOCABULARY)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        program, path = built(Path(sys.argv[1]).resolve(), Path(folder)), Path(folder) / "a.gguf"
        both = {name: [logits(program, write_decoder(path, name, each)) for each in (False, True)] for name in DECODERS}
    np.savez(LOGITS, **both)
