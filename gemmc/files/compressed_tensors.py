"""compressed-tensors: a `weight_packed` of int32 words, or a `weight` of int8 or fp8, with a `weight_scale`."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..arrays.conversion import Array
from ..passes.core.errors import Error, require_count
from ..passes.core.integers import ceildiv
from ..passes.core.limits import MAX_DIMENSION
from ..passes.core.sizes import check_shape, spell
from ..passes.machine.encodings import ENCODINGS
from ..weights.kinds import weight_encodings
from ..weights.placement import Placement
from ..weights.quantized import QuantizedWeight
from .contents import Entry, refusing, require_shape
from .layer_parts import FLOATS, named_with, part_of, with_parts_joined
from .mapped_codes import bytes_in_file, fields_of, for_each_row, in_file, weight_of
from .quantization_config import require_known

_PARTS = "", "_packed", "_shape", "_scale", "_zero_point", "_g_idx"
_FORMATS = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense"
_KEYS = {"quant_method", "config_groups", "sparsity_config", "kv_cache_scheme"}
_KEYS |= {"ignore", "version", "quantization_status", "global_compression_ratio", "run_compressed"}
_SCHEME_KEYS = {"targets", "weights", "input_activations", "output_activations"}
_WEIGHT_KEYS = {"num_bits", "symmetric", "group_size", "block_structure", "actorder"}
_WEIGHT_KEYS |= {"observer", "observer_kwargs", "scale_dtype", "zp_dtype"}
_WEIGHT_VALUES = {"type": ("int", "float"), "strategy": ("tensor", "channel", "group", "block"), "dynamic": (False,)}


class _Scheme(NamedTuple):
    """How some of the layers are quantized."""

    encoding: str
    rows: int  # that share a scale
    columns: int
    is_symmetric: bool
    is_reordered: bool


def with_weights_joined(entries: dict[str, Entry], settings: dict[str, Any], folder: Path) -> dict[str, Entry]:
    with refusing(f"the quantized layers in {folder} cannot be read"):
        schemes = _schemes(settings)
    weights = [f"{layer}weight" for part in _PARTS[1:] for layer in named_with(f"weight{part}", entries)]
    return with_parts_joined(entries, folder, weights, _PARTS, partial(_weight, schemes))


def _schemes(settings: dict[str, Any]) -> list[_Scheme]:
    """Checks the configuration. Returns the schemes that a layer's shapes choose among; no pattern is run."""
    require_known(settings, _KEYS, {"format": _FORMATS, "transform_config": ({},)}, "its quantization config")
    if (sparse := _object(settings.get("sparsity_config", {}), "sparsity_config").get("format", "dense")) != "dense":
        raise Error(f"its sparsity_config has the format {sparse!r:.60}, and gemmc reads only dense tensors")
    schemes = []
    for name, group in _object(settings.get("config_groups", {}), "config_groups").items():
        require_known(_object(group, name), _SCHEME_KEYS, {"format": _FORMATS}, f"{name:.80}")
        if group.get("weights") is not None:
            schemes.append(_scheme(_object(group["weights"], f"{name}.weights"), f"{name:.80}.weights"))
    return schemes


def _object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Error(f"its {name:.80} is {value!r:.60}, not a JSON object")
    return value


def _scheme(given: dict[str, Any], where: str) -> _Scheme:
    require_known(given, _WEIGHT_KEYS, _WEIGHT_VALUES, where)
    kind, bits, size = given.get("type", "int"), given.get("num_bits", 8), given.get("group_size")
    encoding = f"s{bits!r}" if kind == "int" else "fp8" * (bits == 8)
    if encoding not in weight_encodings():
        raise Error(f"{where} has num_bits {bits!r:.60}; gemmc reads int of 2 to 6 or 8 bits, and float of 8")
    strategy = given.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
    sizes: Any = {"tensor": (MAX_DIMENSION, MAX_DIMENSION), "channel": (1, MAX_DIMENSION), "group": (1, size)}
    block = sizes.get(strategy) or given.get("block_structure")
    if not isinstance(block, list | tuple) or len(block) != 2:
        raise Error(f"{where} has block_structure {block!r:.60}, not two sizes")
    rows, columns = (require_count(f"the size of a {strategy} in {where}", each, MAX_DIMENSION) for each in block)
    is_reordered = given.get("actorder") in (True, "group", "dynamic")
    return _Scheme(encoding, rows, columns, bool(given.get("symmetric", True)), is_reordered)


def _weight(schemes: list[_Scheme], parts: dict[str, Entry]) -> Entry:
    scale, is_packed = part_of(parts, "_scale", FLOATS), "_packed" in parts
    if is_packed and "" in parts:
        raise Error("the layer has a plain weight too")
    codes = part_of(parts, "_packed", ["int32"], 2) if is_packed else part_of(parts, "", ["int8", "float8_e4m3fn"], 2)
    if is_packed:
        require_shape("its shape", part_of(parts, "_shape", ["int64", "int32"]), (len(codes.shape),))
    check_shape(shape := tuple(parts["_shape"].read().tolist()) if is_packed else codes.shape)
    scheme, (*leading, n, k) = _fitting(schemes, parts, codes, shape), shape
    encoding, grid = ENCODINGS[scheme.encoding], (*leading, ceildiv(n, scheme.rows), ceildiv(k, scheme.columns))
    if "_zero_point" in parts:
        zeros = part_of(parts, "_zero_point", ["int32", "int8", "float8_e4m3fn", *FLOATS])
        words = *leading, ceildiv(grid[-2] * encoding.bits, 32), grid[-1]
        require_shape("its zero_point", zeros, words if zeros.kind == "int32" else scale.shape)

    def read() -> QuantizedWeight:
        # Packed integers are stored unsigned, half of their range higher.
        placement = Placement.dense(encoding.bits)._replace(is_flipped=True)
        placed = in_file(codes, shape, encoding, placement) if is_packed else bytes_in_file(codes, encoding)
        zeros = _zero_points(parts["_zero_point"], encoding.bits, grid) if "_zero_point" in parts else None
        index = parts["_g_idx"].read() if "_g_idx" in parts else None
        return weight_of(
            placed,
            for_each_row(scale.read().reshape(grid), scheme.rows, n),
            for_each_row(zeros, scheme.rows, n) if zeros is not None and zeros.any() else None,
            scheme.columns,
            None if index is None or (index == -1).all() else index,  # which stands for no order
        )

    return Entry(shape, f"INT{encoding.bits}" if encoding.is_integer else "FP8", read, is_quantized=True)


def _fitting(schemes: list[_Scheme], parts: dict[str, Entry], codes: Entry, shape: tuple[int, ...]) -> _Scheme:
    """Returns the scheme that a layer's tensors bear out."""
    (*leading, n, k), scales = shape, parts["_scale"].shape

    def fits(scheme: _Scheme) -> bool:
        encoding, grid = ENCODINGS[scheme.encoding], (*leading, ceildiv(n, scheme.rows), ceildiv(k, scheme.columns))
        width = ceildiv(k * encoding.bits, 32) if codes.kind == "int32" else k
        has_codes = codes.shape == (*leading, n, width) and encoding.is_integer == codes.kind.startswith("int")
        return has_codes and (scales == grid or (grid == (1, 1) and scales in ((), (1,))))

    fitting = [each._replace(rows=min(each.rows, n), columns=min(each.columns, k)) for each in filter(fits, schemes)]
    found = f"{spell(shape)} weights in {spell(codes.shape)} {codes.kind}, with {spell(scales)} scales"
    if not fitting:
        raise Error(f"no entry of config_groups gives {found}")
    # Unpacked integers mean the same at any width that holds them.
    if len({(codes.kind == "int32" and each.encoding, each.rows, each.columns) for each in fitting}) > 1:
        raise Error(f"entries of config_groups that differ in num_bits or in their groups all give {found}")
    if "_zero_point" not in parts and not any(each.is_symmetric for each in fitting):
        raise Error("symmetric is false, but its zero_point is missing")
    if "_g_idx" not in parts and all(each.is_reordered for each in fitting):
        raise Error("actorder reorders its groups, but its g_idx is missing")
    return max(fitting, key=lambda each: ENCODINGS[each.encoding].bits)


def _zero_points(entry: Entry, bits: int, grid: tuple[int, ...]) -> Array:
    """Reads zero points in the shape of the scales. Those in words are packed along N."""
    if entry.kind != "int32":
        return entry.read().reshape(grid)
    fields = fields_of(entry.read().swapaxes(-1, -2), bits)[..., : grid[-2]].swapaxes(-1, -2)
    return fields.astype("i2") - (1 << bits - 1)
