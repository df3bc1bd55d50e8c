# ruff: noqa: F821  (lit provides `config`)
import os
import sys

import lit.formats

from gemmc.machine.host import host

config.name = "gemmc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = os.path.join(config.test_source_root, "..", "build", "lit")
config.environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), config.environment["PATH"]])
config.environment["GEMMC_CACHE_DIR"] = os.path.join(config.test_exec_root, "cache")
python_path = os.path.join(config.test_source_root, "startup"), os.environ.get("PYTHONPATH")
config.environment["PYTHONPATH"] = os.pathsep.join(filter(None, python_path))
config.environment["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's idle threads would spin in every gemmc-opt
config.available_features |= host().features
config.substitutions.append((r"\bFileCheck\b", "filecheck"))
