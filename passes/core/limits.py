"""The sizes past which input is refused. `docs/interface.md` states them for users."""

MAX_DIMENSION = 2**31 - 1
MAX_ELEMENTS = 2**40
MAX_RANK = 16
MAX_THREADS = 1024
MAX_TENSORS = 100_000  # a layer's inputs, constants and outputs together
MAX_VALUES = 200_000  # in a graph
MAX_OPS = 1_000_000  # at the top level of a function
MAX_SCALAR_OPS = 4_000_000  # ops inside their bodies
MAX_TEXT = 2**24  # characters of MLIR, less its weights, and with its aliases expanded
MAX_NESTING = 200
MAX_FILE = 2**33  # bytes of MLIR with its weights, which text spells in two digits to a byte
MAX_CALL_DEPTH = 64
