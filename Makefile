PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed
# pip compiles nothing, since little of what it installs is imported. So Python must keep what it compiles.
INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint docs chart benchmarks model peers gpu-tools

demo: $(READY)
	$(BIN)/gemmc info
	$(BIN)/python examples/feed_forward.py
	$(BIN)/gemmc bench 1x3072x768 32x3072x768 384x3072x768

test: $(READY)
	$(BIN)/lit --verbose --succinct lit_tests
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal -rs

# Every variant of every test on every target. tests/shared/matrix.py says what `test` leaves out.
test-all:
	GEMMC_TEST_EVERYTHING=1 $(MAKE) test

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/python docs/walkthrough.py

# Times whole models beside their peers, and draws the README's chart. It needs LLAMA_BIN and IK_LLAMA_BIN; see
# benchmarks/whole.py. Without its dependencies, OpenVINO comes with no telemetry.
chart: peers
	$(INSTALL) matplotlib
	$(INSTALL) --no-deps openvino
	$(BIN)/python -m benchmarks.page whole
	$(BIN)/python -m benchmarks.chart

# All the other figures. Set GGML_LIB to have llama.cpp among the peers of single layers; see benchmarks/llama.py.
benchmarks: chart
	$(BIN)/python -m benchmarks.schemes
	$(BIN)/python -m benchmarks.int4
	$(BIN)/python -m benchmarks.page families compare sweep models

# Figures for CPUs that are not at hand. It needs llvm-mca; see benchmarks/model.py.
model: $(READY)
	$(BIN)/python -m benchmarks.model

# Optional: with these, `gemmc bench` has more peers than NumPy, the Ray example runs, and so do their tests.
# Transformers imports torchao if it is installed, and PEFT's adapters bitsandbytes, which is slow and noisy. So those two
# lie in a folder of their own, where only the tests look.
peers: $(READY)
	$(INSTALL) torch==2.13.0 onnx onnxruntime ray transformers peft sentence-transformers gguf compressed-tensors
	test -d .venv/apart || $(INSTALL) --no-deps --target .venv/apart torchao bitsandbytes

# Optional: an OpenCL device on the CPU, from conda-forge, and NVIDIA's assembler. The tests of GPU targets use them.
gpu-tools: $(READY)
	$(INSTALL) nvidia-cuda-nvcc-cu12
	test -d .venv/pocl/etc/OpenCL/vendors || micromamba create --yes --quiet --prefix $(CURDIR)/.venv/pocl --channel conda-forge pocl

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	touch $@
