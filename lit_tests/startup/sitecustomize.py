"""Python loads this as each of lit's commands starts. Cycle collection would take a third of a short `gemmc-opt`."""

import atexit
import gc

gc.disable()
atexit.register(gc.freeze)  # Python collects at exit even so, but not what is frozen
