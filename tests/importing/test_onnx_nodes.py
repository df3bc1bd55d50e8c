"""ONNX's own node tests, from the installed package. Each case is right or refused, and never wrong."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from matrix import IS_WHOLE_MATRIX
from onnx_models import as_list, by_reference, onnx

import gemmc
from gemmc.importing.onnx.table import MICROSOFT
from gemmc.importing.onnx.walk import OPS

# The cases of `Not` have opset 1, and the others take only shapes. test_onnx_models.py has all three.
ONLY_IN_MODELS = {"Not", "Range", "ReduceProd"}
COMPILED_OF = 1 if IS_WHOLE_MATRIX else 20  # one in so many is compiled in a default run


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases()


def as_array(tensor):
    return onnx.numpy_helper.to_array(tensor) if isinstance(tensor, onnx.TensorProto) else np.asarray(tensor)


def imported(case):
    """The cases give shapes and axes as inputs. If that is refused they become constants, as they are in models."""
    feed = {each.name: data for each, data in zip(case.model.graph.input, case.data_sets[0][0], strict=True)}
    if any(isinstance(each, list | None) for each in feed.values()):
        return gemmc.from_onnx(case.model), feed
    feed = {name: as_array(data) for name, data in feed.items()}
    try:
        return gemmc.from_onnx(case.model), feed
    except gemmc.Error:
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        for name in list(feed)[1:] or list(feed):
            if feed[name].size <= 16 and feed[name].ndim < 2:
                model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(name), name))
        return gemmc.from_onnx(model), feed


def is_right(case, runner):
    """False if it is refused."""
    try:
        graph, feed = imported(case)
        results = as_list(runner(graph)(**feed))
    except gemmc.Error as error:
        assert type(error) is gemmc.Error and "bug" not in str(error), case.name
        return False
    for ours, theirs in zip(results, map(as_array, case.data_sets[0][1]), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), case.name
        if ours.dtype.kind in "iub":
            np.testing.assert_array_equal(ours, theirs, case.name)
        else:  # the cases round each step in 16 bits, and gemmc rounds only the last
            rtol = case.rtol if ours.itemsize > 2 else 2**-6
            np.testing.assert_allclose(*(each.astype(float) for each in (ours, theirs)), rtol, 1e-6, err_msg=case.name)
    return True


def test_no_case_is_wrong_and_each_op_of_the_table_has_one_that_is_right(cases):
    right = [each for each in cases if "expanded" not in each.name and is_right(each, by_reference)]
    tested = {node.op_type for each in right for node in each.model.graph.node}
    assert {name for name in OPS if not name.startswith(MICROSOFT)} - tested <= ONLY_IN_MODELS
    assert all(is_right(each, gemmc.compile) for each in right[::COMPILED_OF])
    stated = re.search(r"(\d+) are right", (Path(__file__).parents[2] / "docs/onnx.md").read_text())
    assert len(right) >= int(stated[1])
    for case in [each for each in cases if "expanded" in each.name][::COMPILED_OF]:
        is_right(case, by_reference)
