"""What a default run must not lose: a variant of a test, or an instruction."""

import re
from collections import defaultdict

import numpy as np
import pytest
from exported import ExportedLayer
from helpers import DTYPES, against_guard_page, assert_is_product, linear_graph, random
from machines import NATIVE, compile_for
from matrix import COLLECTED, KEPT, TARGET_FIXTURES, is_named_by, target_fixture
from quantized import assert_is_quantized_product, random_codes, random_weights

import gemmc
from gemmc import ops
from gemmc.machine.cpus import TARGETS
from gemmc.machine.targets import resolve_target
from gemmc.passes.machine.instructions import INSTRUCTIONS

# A target, and the activations and weights for which it selects each instruction.
SELECTED_BY = {
    "mulps.128": ("x86-64", "f32", "f32"),
    "pmaddwd.128": ("x86-64", "u8", "s8"),
    "vfmadd231ps.256": ("avx2", "f32", "f32"),
    "vpmaddwd.256": ("avx2", "u8", "s8"),
    "vpmaddubsw.256": ("avx2", "s8", "int4"),
    "vpdpbusd.256": ("avx-vnni", "u8", "s8"),
    "vfmadd231ps.512": ("avx512", "f32", "f32"),
    "vpmaddwd.512": ("avx512", "u8", "s8"),
    "vpmaddubsw.512": ("avx512", "s8", "int4"),
    "vpdpbusd.512": ("avx512-vnni", "u8", "s8"),
    "vdpbf16ps.512": ("avx512-bf16", "bf16", "bf16"),
    "tdpbf16ps": ("amx", "bf16", "bf16"),
    "tdpbusd": ("amx", "u8", "s8"),
    "tdpbssd": ("amx", "s8", "s8"),
    "vpdpbusd.512.signed": ("amx", "s8", "s8"),  # for its few rows
    "fmla": ("neon", "f32", "f32"),
    "smlal": ("neon", "u8", "s8"),
    "sdot": ("neon-dot", "s8", "s8"),
    "udot": ("neon-dot", "u8", "u8"),
    "bfmmla": ("neon-i8mm", "bf16", "bf16"),
    "smmla": ("neon-i8mm", "s8", "s8"),
    "usmmla": ("neon-i8mm", "u8", "s8"),
}
N, K = 67, 141  # ragged for every instruction


def product_of(activations, weights, rng):
    """A graph, and a function that checks its result for an input."""
    if weights in DTYPES:
        w = random(rng, (N, K), weights)
        return linear_graph(w, dtype=activations), lambda y, x: assert_is_product(y, x, w, activations)
    if weights == "int4":
        w, graph = random_weights(rng, N, K, 4, 32), gemmc.Graph()
        graph.output(ops.linear(ops.dequantize(graph.input("x", ("M", K), activations), 1), w.quantized))
        return graph, lambda y, x: assert_is_quantized_product(y, x, w)
    w = random_codes(rng, (N, K), weights)
    return linear_graph(w, dtype=activations), lambda y, x: np.testing.assert_array_equal(y, x.astype(np.int64) @ w.T)


@pytest.mark.parametrize("instruction", INSTRUCTIONS)
def test_an_instruction_is_selected_and_gives_the_right_numbers(instruction, rng):
    """Its machine code runs natively, under qemu, or with AMX trapped. Failing all three, plain code stands in."""
    target, activations, weights = SELECTED_BY[instruction]
    graph, check = product_of(activations, weights, rng)
    if target == "amx" and "avx512-bf16" in NATIVE:
        layer = ExportedLayer(graph, target, 1, trap_tiles="amx" not in NATIVE)
    else:
        layer = compile_for(graph, target, 1)
    explained = layer.explain()
    assert re.search(rf"  {re.escape(instruction)}[ ,]", explained)

    asm = (gemmc.compile(graph, target, 1) if "emulated" in explained else layer).asm()
    mnemonic, _, width = instruction.removesuffix(".signed").partition(".")
    register = {"128": "%xmm", "256": "%ymm", "512": "%zmm", "": "%tmm" if target == "amx" else "v"}[width]
    assert re.search(rf"\s{mnemonic}\s.*{register}", asm)

    for m in 1, 3, 37:
        x = (random if activations in DTYPES else random_codes)(rng, (m, K), activations)
        check(layer(against_guard_page(x, "end")), x)


def test_every_instruction_and_every_target_has_a_case_that_a_default_run_keeps(pytestconfig):
    assert SELECTED_BY.keys() == INSTRUCTIONS.keys()
    assert {target for target, *_ in SELECTED_BY.values()} == TARGETS.keys()
    left_out = set(pytestconfig.stash[COLLECTED]) - set(pytestconfig.stash[KEPT])
    assert not any(case.function is test_an_instruction_is_selected_and_gives_the_right_numbers for case in left_out)


def variant_of(case):
    """Its test, and each of its parameters but the target."""
    parameters = case.callspec.params if hasattr(case, "callspec") else {}
    return case.path, case.originalname, repr([each for each in parameters.items() if each[0] != target_fixture(case)])


def test_every_variant_is_kept_on_the_hosts_best_target(pytestconfig):
    """Of the tests that this run collected. One that is sampled keeps at least one."""
    collected, kept = pytestconfig.stash[COLLECTED], pytestconfig.stash[KEPT]
    assert {case.function for case in kept} == {case.function for case in collected}
    whole = [case for case in collected if not case.get_closest_marker("sampled")]
    kept_on = {variant_of(case): (target_fixture(case), set()) for case in whole}
    for case in set(kept).intersection(whole):
        fixture, targets = kept_on[variant_of(case)]
        targets.add(fixture and case.callspec.params[fixture])
    features = set(resolve_target("host", 1).features)
    for variant, (fixture, targets) in kept_on.items():
        assert targets, variant
        if fixture not in (None, "gpu"):
            assert [name for name in TARGET_FIXTURES[fixture] if features >= set(TARGETS[name])][-1] in targets, variant


def test_every_target_that_a_mark_names_has_such_a_case(pytestconfig):
    """A misspelt target or parameter would otherwise drop its case unseen."""
    cases_of = defaultdict(list)
    for case in pytestconfig.stash[COLLECTED]:
        cases_of[case.path, case.originalname].append(case)
    for test, cases in cases_of.items():
        for mark in cases[0].iter_markers("also_on"):
            fixture = target_fixture(cases[0])
            assert fixture, test
            missing = set(mark.args) - {case.callspec.params[fixture] for case in cases if is_named_by(mark, case)}
            assert not missing or (fixture == "runnable_target" and missing <= TARGETS.keys() - NATIVE), test
