"""`compare`, with gemmc and its peers held to AVX2. A peer that has no switch for that is left out.

    python -m benchmarks.avx2 [the options of compare]

llama.cpp takes part if GGML_AVX2_LIB names a build with GGML_NATIVE=OFF, and GGML_AVX2, GGML_FMA and GGML_F16C on.
"""

import os
import sys

from gemmc.machine.host import host

from . import compare

_HELD = {
    "GEMMC_TARGET": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}

if __name__ == "__main__":
    if not _HELD.items() <= os.environ.items():  # the libraries read them as they load
        os.execve(sys.executable, [sys.executable, "-m", "benchmarks.avx2", *sys.argv[1:]], os.environ | _HELD)
    os.environ.pop("GGML_LIB", None)
    if "GGML_AVX2_LIB" in os.environ:
        os.environ["GGML_LIB"] = os.environ["GGML_AVX2_LIB"]
    has_more = bool(host().features & {"avx512f", "avxvnni"})
    compare.main(modes=["f32", "w4", "w4a8"], left_out=["onnxruntime"] * has_more)
