"""A child that is forked while another thread is in gemmc can go on using it."""

import os
from pathlib import Path

import pytest
from helpers import run_python

# The other thread lingers in the import of one module, and the main one forks just then.
_DURING_IMPORTS = """
import os, signal, sys, threading, time
from importlib.machinery import PathFinder
import numpy as np, gemmc

def work():
    graph = gemmc.Graph()
    graph.output(graph.input("x", ("M", 8), "bf16") * 2)
    return graph

class Lingering:
    def create_module(self, spec):
        return None

    def exec_module(self, module):
        is_inside.set()
        time.sleep(0.2)
        loader.exec_module(module)

    def find_spec(self, name, path, target=None):
        global loader
        if name == sys.argv[1]:
            spec = PathFinder.find_spec(name, path)
            loader, spec.loader = spec.loader, self
            return spec

sys.meta_path.insert(0, Lingering())
is_inside = threading.Event()
threading.Thread(target=lambda: eval(sys.argv[2])).start()
assert is_inside.wait(60)
if not os.fork():
    signal.alarm(60)
    eval(sys.argv[2])
    os._exit(0)
print(os.wait()[1])
"""


@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("torch_mlir.ir", "gemmc.compile(work())"),
        ("ml_dtypes", "gemmc.quantize_weight(np.ones((2, 8)), 'fp8')"),
    ],
)
def test_during_a_lazy_import(module, call):
    assert run_python(_DURING_IMPORTS, module, call, env=os.environ | {"GEMMC_CACHE": "0"}) == "0\n"


def test_while_a_lock_is_held(tmp_path):
    """Those of the progress bars, and of tempfile, which the cache's first write takes."""
    script = """
import os, signal, tempfile, threading, time, tqdm
from pathlib import Path
from gemmc.storage.folders import write_privately
from gemmc.process.progress import progress_bar

def linger():
    is_inside.set()
    time.sleep(0.2)

def draw(pause):
    with tqdm.std.TqdmDefaultWriteLock.th_lock:
        pause()
        progress_bar(total=1).close()

def write(pause):
    tempfile._RandomNameSequence = lambda: pause() or iter("abc")
    assert write_privately(Path(os.environ["GEMMC_CACHE_DIR"], "code", "entry"), b"")

for work in draw, write:
    is_inside = threading.Event()
    threading.Thread(target=work, args=(linger,)).start()
    is_inside.wait()
    if not os.fork():
        signal.alarm(60)
        (thread := threading.Thread(target=work, args=(int,))).start()
        thread.join()
        os._exit(0)
    print(os.wait()[1])
"""
    assert run_python(script, env=os.environ | {"GEMMC_CACHE_DIR": str(tmp_path)}) == "0\n0\n"


def test_a_fork_does_not_wait_for_an_import_that_is_not_gemmcs(tmp_path):
    (tmp_path / "server.py").write_text("import __main__, gemmc\n__main__.is_inside.set()\n__main__.is_over.wait()")
    script = """
import os, threading, gemmc
is_inside, is_over = threading.Event(), threading.Event()
threading.Thread(target=__import__, args=("server",)).start()
is_inside.wait()
if not os.fork():
    os._exit(0)
is_over.set()
print(os.wait()[1])
"""
    program = f"import sys, warnings; sys.path.append({str(tmp_path)!r}); warnings.showwarning = print\n{script}"
    assert "gemmc" not in run_python(program)


def test_nothing_has_python_3_11s_lock_for_cached_properties():
    """It is one for all instances, and is held while the property is computed."""
    sources = [path for folder in ("gemmc", "passes") for path in (Path(__file__).parents[2] / folder).rglob("*.py")]
    assert not [path for path in sources if "cached_property\n" in path.read_text()]
