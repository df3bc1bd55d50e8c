"""The rules that choose blocks."""

from functools import partial

import pytest
from helpers import assert_is_product, linear_graph, random
from hypothesis import given, settings
from hypothesis import strategies as st
from machines import compile_for

from gemmc.passes.machine import costs
from gemmc.passes.machine.blocking import (
    Budgets,
    Grid,
    attention_blocks,
    cache_blocks,
    in_pieces,
    register_tile,
    thread_grid,
)
from gemmc.passes.machine.costs import step_slots
from gemmc.passes.machine.instructions import INSTRUCTIONS

FMA = INSTRUCTIONS["vfmadd231ps.512"]
BUDGETS = Budgets(weights=256 << 10, rows=512 << 10, square=2 << 20, tiles=32 << 10)


def best_tile(n, for_each_column=0, has_slow_loads=False):
    def slots(tile):
        return step_slots(FMA, tile, has_slow_loads) + tile[1] * for_each_column

    return register_tile(FMA.tiles, None, n, 1, slots)


@pytest.mark.parametrize(
    ("m", "n", "k", "threads", "grid"),
    [
        (1024, 1024, 1024, 4, (2, 2, 1)),  # the squarest
        (4096, 256, 1024, 4, (4, 1, 1)),
        (1, 4096, 4096, 8, (1, 8, 1)),
        (1, 128, 8192, 8, (1, 2, 4)),  # K is sliced as little as possible
        (1, 64, 1 << 20, 64, (1, 1, 16)),  # and only up to the limit
        (1, 64, 64, 8, (1, 1, 1)),  # too little work
        (12, 192, 400, 7, (1, 3, 1)),  # threads idle
    ],
)
def test_thread_grids(m, n, k, threads, grid):
    assert thread_grid(m, n, k, (6, 64), threads, max_k_slices=16) == grid


@settings(max_examples=200)
@given(*[st.integers(1, 10_000)] * 3, st.integers(1, 128), st.integers(1, 8))
def test_a_grid_never_has_more_threads_than_allowed_or_than_tiles(m, n, k, threads, slices):
    grid = thread_grid(m, n, k, (6, 64), threads, slices)
    assert grid.threads <= threads and grid.k <= slices
    assert (grid.m - 1) * 6 < m and (grid.n - 1) * 64 < n


@pytest.mark.parametrize(
    ("n", "tile"), [(4096, (6, 64)), (1280, (6, 64)), (96, (8, 48)), (80, (5, 80)), (32, (12, 32)), (10, (8, 16))]
)
def test_the_register_tile_avoids_padding(n, tile):
    assert best_tile(n) == tile


def test_a_taller_tile_is_chosen_where_decoding_takes_slots():
    assert best_tile(4096, for_each_column=1 / 16) == (12, 32)


def test_where_loads_are_slow_a_tile_stays_three_vectors_wide():
    assert best_tile(4096, for_each_column=1 / 16, has_slow_loads=True) == (8, 48)


def test_rows_stay_in_cache_if_enough_fit_and_a_square_does_otherwise():
    assert cache_blocks(768, (6, 64, 1), 32, 32, BUDGETS, repacks=False)[:3] == (168, 64, 768)
    assert cache_blocks(4096, (6, 64, 1), 32, 32, BUDGETS, repacks=False)[:3] == (372, 320, 1024)
    in_l2 = BUDGETS._replace(square=768 << 10)  # where 4 * 252 * (256 + 512) bytes fill it
    assert cache_blocks(4096, (6, 64, 1), 32, 32, in_l2, repacks=False)[:3] == (252, 256, 512)


def test_a_narrow_panel_keeps_k_whole_only_where_l3_is_fast():
    def blocks(budgets, repacks):
        return cache_blocks(8192, (5, 16, 32), 16, 16, budgets._replace(weights=128 << 10), repacks)[:3]

    assert blocks(BUDGETS, repacks=True) == (190, 192, 8192) and blocks(BUDGETS, repacks=False)[2] == 4096
    assert blocks(BUDGETS._replace(square=768 << 10), repacks=True)[2] == 1024


def test_a_shallow_and_wide_product_goes_row_by_row_unless_its_weights_would_not_stay():
    def rows(n, repacks=False):
        return cache_blocks(64, (6, 64, 1), 32, 32, BUDGETS, repacks, n=n).mc

    assert rows(256) == 12 and rows(64) == rows(4096) == rows(256, repacks=True) == 2046


@settings(max_examples=200)
@given(st.integers(1, 10**7), st.sampled_from([2, 4]), st.sampled_from([1, 2]), st.booleans())
def test_cache_blocks_are_whole_tiles_within_their_budgets(k, size, group, repacks):
    mc, nc, kc, *_ = cache_blocks(k, (6, 64, group), 8 * size, 8 * size, BUDGETS, repacks)
    assert (mc % 6, nc % 64, kc % group) == (0, 0, 0) and min(mc, nc, kc) > 0
    assert kc * 64 * size <= BUDGETS.weights
    assert mc * k * size <= BUDGETS.rows or 4 * mc * mc + mc * kc * size <= BUDGETS.square


@pytest.mark.parametrize(
    ("shape", "pieces"),
    [((1, 1536, 576), "1x2x1"), ((1, 28672, 4096), "1x8x1"), ((1024, 768, 3072), "3x2x1"), ((64, 640, 4096), "1x2x1")],
    ids=["too little work", "wide", "tall", "uneven panels"],
)
def test_a_thread_is_given_pieces_only_where_they_cost_little(shape, pieces):
    assert str(in_pieces(Grid(1, 2, 1), *shape, tile=(6, 64))) == pieces


def test_pieces_are_of_rows_where_each_would_compute_its_rows_again():
    cut = partial(in_pieces, Grid(2, 1, 1), 1500, 1536, 384, (6, 16))
    assert (str(cut()), str(cut(costs.LAZY_EDGE))) == ("2x4x1", "4x1x1")


@pytest.mark.parametrize(("name", "n", "tile"), [("avx512", 112, "3x112"), ("avx2", 20, "3x24"), ("neon", 28, "3x28")])
def test_a_small_n_gets_one_panel_of_its_own_width(name, n, tile, rng):
    x, w = random(rng, (11, 70)), random(rng, (n, 70))
    layer = compile_for(linear_graph(w), name, 1)
    assert f"registers    {tile}" in layer.explain()
    assert_is_product(layer(x), x, w, "f32")


@pytest.mark.parametrize(("name", "n", "last"), [("avx512", 171, 32), ("avx2", 55, 8)])
def test_the_last_panel_leaves_out_its_vectors_of_padding(name, n, last, rng):
    w = random(rng, (n, 610))
    layer = compile_for(linear_graph(w, rows=17), name, 2)
    assert f"multiplies only {last} columns" in layer.explain()
    assert_is_product(layer(x := random(rng, (17, 610))), x, w, "f32")


@pytest.mark.parametrize(
    ("group", "lanes", "queries"), [(1, 8, 12), (3, 8, 4), (4, 8, 3), (7, 8, 3), (8, 8, 3), (32, 8, 1), (1, 16, 24)]
)
def test_a_run_of_queries_is_shorter_only_on_narrow_vectors_and_in_whole_tiles(group, lanes, queries):
    run, most = attention_blocks(group, 6, lanes < 16)
    assert run == queries and most % run == 0
