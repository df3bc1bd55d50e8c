"""A GGUF file's tensors as a Transformers model's parameters, with what llama.cpp's converter did undone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gguf
import numpy as np

from ...arrays.conversion import Array
from ...files.contents import Entry, ModelWeights, require_shape
from ...passes.core.errors import Error
from ...weights.joining import concatenated
from ...weights.precision import Weights
from ...weights.quantized import QuantizedWeight
from .gguf_architectures import architecture_of
from .gguf_rotary import rotary_tensors

_SUFFIXES = ".weight", ".bias"


def renamed(file: ModelWeights, model: Any) -> dict[str, Entry]:
    """Returns the tensors, under the names of the model's parameters. A bias that the file lacks is zeros.

    A quantized stack of experts is `[E, N, K]`, whatever the parameter's shape.
    """
    architecture, config, entries = architecture_of(file._metadata), model.config, {}
    conventions, names = (
        architecture.conventions,
        gguf.get_tensor_name_map(architecture.number, config.num_hidden_layers),
    )
    stored = {name: entry for name, entry in file._entries.items() if name not in rotary_tensors(architecture)}

    def theirs(ours: str) -> str:
        if not (name := names.get_name(ours, try_suffixes=_SUFFIXES)):
            raise Error(f"the gguf package has no name for {ours} in this architecture")
        return name if name.endswith(_SUFFIXES) else f"{name}.weight"

    def take(ours: str, shape: tuple[int, ...]) -> Entry:
        if (entry := stored.pop(name := theirs(ours), None)) is None:
            if not name.endswith(".bias"):
                raise Error(f"it lacks {name}")
            return Entry(shape, "float32", partial(np.zeros, shape, np.float32))
        if (1, *entry.shape) == shape:  # the converter drops an axis of one
            entry = _with_rows(entry, lambda rows: rows[None])._replace(shape=shape)
        require_shape(name, entry, shape)
        if conventions.rotates_neighbours and (".attn_q." in name or ".attn_k." in name):
            return _with_halves_apart(entry, config.head_dim)
        if conventions.adds_one_to_norms and name.endswith("norm.weight"):
            return Entry(shape, "float32", lambda: entry.read().astype(np.float32) - 1)
        return entry

    for ours, empty in model.state_dict().items():
        if ".experts." in ours:
            entries[ours] = _experts(ours, tuple(empty.shape), take, conventions.interleaves_gates)
        elif ours not in model.all_tied_weights_keys:
            entries[ours] = take(ours, tuple(empty.shape))
    for name in stored:
        if not name.endswith(".bias") or np.any(np.asarray(file[name])):
            raise Error(f"{type(model).__name__} has no place for {name!r:.200}")
    return entries


def _experts(
    ours: str, shape: tuple[int, ...], take: Callable[[str, tuple[int, ...]], Entry], is_interleaved: bool
) -> Entry:
    """Returns the weights or biases of a layer's experts. The file has each projection apart, as `[E, N, K]`."""
    name = ours.removesuffix("_bias") + (".bias" if ours.endswith("_bias") else ".weight")
    is_transposed = is_interleaved and len(shape) == 3
    count, rows, *depth = (shape[0], shape[2], shape[1]) if is_transposed else shape
    if "gate_up_proj" in name:
        gate, up = (take(name.replace("gate_up", part), (count, rows // 2, *depth)) for part in ("gate", "up"))
        if gate.is_quantized != up.is_quantized:
            raise Error(f"for {ours} it has {gate.kind} and {up.kind}; both or neither must be quantized")
        entry = _joined(gate, up)
        if is_interleaved:
            entry = _with_rows(entry, lambda each: each[:, np.arange(rows).reshape(2, -1).T.reshape(-1)])
    else:
        entry = take(name, (count, rows, *depth))
    if is_transposed and not entry.is_quantized:
        return entry._replace(shape=shape, read=lambda: np.ascontiguousarray(entry.read().swapaxes(1, 2)))
    return entry


def _joined(gate: Entry, up: Entry) -> Entry:
    """Puts each expert's gate rows before its up rows."""
    shape = gate.shape[0], 2 * gate.shape[1], *gate.shape[2:]
    if gate.is_quantized:
        return gate._replace(shape=shape, read=lambda: concatenated([gate.read(), up.read()], 1))
    kind = gate.kind if gate.kind == up.kind else "float32"
    return Entry(shape, kind, lambda: np.concatenate([gate.read(), up.read()], 1, dtype=kind))


def _with_halves_apart(entry: Entry, head_size: int) -> Entry:
    """Puts rows in the order that Transformers' rotary embedding expects.

    llama.cpp rotates neighbouring channels together, and Transformers those that are half a head apart.
    """
    rows = np.arange(entry.shape[0]).reshape(-1, head_size // 2, 2).swapaxes(1, 2).reshape(-1)
    return _with_rows(entry, lambda each: each[rows])


def _with_rows(entry: Entry, pick: Callable[[Array], Array]) -> Entry:
    def read() -> Weights:
        stored = entry.read()
        return stored._rows(pick) if isinstance(stored, QuantizedWeight) else np.ascontiguousarray(pick(stored))

    return entry._replace(read=read)
