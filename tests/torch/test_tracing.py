"""A trace stands for Python code only while that code would do the same. Nearly all of these share one kernel."""

import copy
import cProfile
import functools
import gc
import itertools
import os
import random
import threading
import time
import types
import weakref

import numpy as np
import pytest
from helpers import optional
from test_torch_backend import ops_run_by
from test_torch_optimize import inference  # noqa: F401  (a fixture)

import gemmc

torch = optional("torch")
changes = optional("gemmc.torch.changes")
nn, functional = torch.nn, torch.nn.functional

SETTINGS = {"is_negated": False}
IS_NEGATED = False


def helper(y):
    return y


class Model(nn.Module):
    """`function` takes the model and the inputs."""

    is_negated = False

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.linear = function, nn.Linear(16, 16, bias=False)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs, **named):
        return self.function(self, *inputs, **named)


def pair(function, **parts):
    plain = Model(function, **parts).eval()
    return plain, gemmc.torch.optimize(copy.deepcopy(plain))


def fusion_of(model):
    return gemmc.torch.report(model).partition("from the floats.\n")[2]


def assert_same(plain, model, *inputs, says="is one native call.", **named):
    inputs = inputs or (torch.randn(3, 16),)
    wanted, got = (torch.manual_seed(0) and each(*copy.deepcopy(inputs), **named) for each in (plain, model))
    torch.testing.assert_close(got, wanted, rtol=1e-5, atol=1e-5)
    assert says in fusion_of(model)


def signed(model, x, is_negated):
    return -model.linear(x) if is_negated else model.linear(x)


def _closure():
    flag = False

    def change(_):
        nonlocal flag
        flag = True

    return lambda m, x: signed(m, x, flag), change


def _with_default(m, x, flag=False):
    return signed(m, x, flag)


def _with_import(m, x):
    from test_tracing import IS_NEGATED as flag

    return signed(m, x, flag)


class Slotted:
    __slots__ = ("flag",)

    def __init__(self):
        self.flag = False


OWN = {
    "attribute": (lambda m, x: signed(m, x, m.flag), lambda m: setattr(m, "flag", True)),
    "new attribute": (lambda m, x: signed(m, x, hasattr(m, "new")), lambda m: setattr(m, "new", 1)),
    "computed name": (lambda m, x: signed(m, x, getattr(m, f"flag{m.number}")), lambda m: setattr(m, "flag1", True)),
    "list": (lambda m, x: signed(m, x, m.items[0]), lambda m: m.items.insert(0, True)),
    "set": (lambda m, x: signed(m, x, 1 in m.members), lambda m: m.members.add(1)),
    "object": (lambda m, x: signed(m, x, m.inner.flag), lambda m: setattr(m.inner, "flag", True)),
    "slot": (lambda m, x: signed(m, x, m.slotted.flag), lambda m: setattr(m.slotted, "flag", True)),
    "training": (lambda m, x: signed(m, x, m.training), lambda m: m.train()),
    "class of a child": (lambda m, x: m.child(m.linear(x)), lambda m: setattr(m.child, "__class__", nn.Tanh)),
    "child": (lambda m, x: m.child(m.linear(x)), lambda m: setattr(m, "child", nn.Tanh())),
    "child's forward": (lambda m, x: m.child(m.linear(x)), lambda m: setattr(m.child, "forward", torch.tanh)),
    "own forward": (
        lambda m, x: m.linear(x),
        lambda m: setattr(m, "forward", functools.partial(signed, m, is_negated=1)),
    ),
    "weight": (lambda m, x: m.linear(x), lambda m: m.linear.weight.data[3].fill_(2)),
    "weight's data": (lambda m, x: m.linear(x), lambda m: setattr(m.linear.weight, "data", torch.eye(16))),
    "parameter": (lambda m, x: m.linear(x), lambda m: setattr(m.linear, "weight", nn.Parameter(torch.eye(16)))),
    "bias": (lambda m, x: m.linear(x), lambda m: setattr(m.linear, "bias", nn.Parameter(torch.ones(16)))),
    "tensor": (lambda m, x: m.linear(x) + m.tensor, lambda m: m.tensor.data.add_(1)),
    "tensor's shape": (lambda m, x: m.linear(x) + m.tensor, lambda m: setattr(m.tensor, "data", torch.ones(1))),
    "tensor resized": (lambda m, x: m.linear(x) + len(m.tensor), lambda m: m.tensor.resize_(3)),
    "tensor swapped": (
        lambda m, x: m.linear(x) + m.tensor,
        lambda m: torch.utils.swap_tensors(m.tensor, torch.ones(1)),
    ),
    "tensor's dtype": (
        lambda m, x: signed(m, x, m.tensor.dtype is torch.int32),
        lambda m: setattr(m.tensor, "data", m.tensor.view(torch.int32)),
    ),
    "tensor's sixth axis": (lambda m, x: m.linear(x) + m.deep.shape[5], lambda m: m.deep.transpose_(4, 5)),
}


@pytest.mark.parametrize("name", OWN)
def test_a_change_to_the_module_is_never_missed(name):
    function, change = OWN[name]
    parts = {"flag": False, "flag1": False, "number": 1, "items": [False], "members": set(), "slotted": Slotted()}
    parts |= {"deep": torch.zeros(1, 1, 1, 1, 2, 3)} if "axis" in name else {}
    plain, model = pair(
        function, **parts, inner=types.SimpleNamespace(flag=False), child=nn.Identity(), tensor=torch.zeros(16)
    )
    for _ in range(2):
        assert_same(plain, model)
    before = plain(x := torch.randn(3, 16))
    change(plain), change(model)
    assert not torch.equal(plain(x), before)
    assert_same(plain, model)


SHARED = {
    "global": (lambda m, x: signed(m, x, IS_NEGATED), lambda patch: patch.setitem(globals(), "IS_NEGATED", True)),
    "import": (_with_import, lambda patch: patch.setitem(globals(), "IS_NEGATED", True)),
    "dict": (
        lambda m, x: signed(m, x, SETTINGS["is_negated"]),
        lambda patch: patch.setitem(SETTINGS, "is_negated", True),
    ),
    "class": (lambda m, x: signed(m, x, m.is_negated), lambda patch: patch.setattr(Model, "is_negated", True)),
    "function": (lambda m, x: helper(m.linear(x)), lambda patch: patch.setitem(globals(), "helper", torch.neg)),
    "code": (
        lambda m, x: helper(m.linear(x)),
        lambda patch: patch.setattr(helper, "__code__", (lambda y: -y).__code__),
    ),
    "default": (_with_default, lambda patch: patch.setattr(_with_default, "__defaults__", (True,))),
    "closure": _closure(),
    "builtin": (lambda m, x: signed(m, x, abs(0)), lambda patch: patch.setitem(globals(), "abs", lambda _: 1)),
    "environment": (lambda m, x: signed(m, x, os.environ.get("NEGATE")), lambda patch: patch.setenv("NEGATE", "1")),
    "PyTorch's function": (
        lambda m, x: functional.tanh(m.linear(x)),
        lambda patch: patch.setattr(functional, "tanh", torch.neg),
    ),
    "a tensor's method": (
        lambda m, x: m.linear(x).tanh(),
        lambda patch: patch.setattr(torch.Tensor, "tanh", lambda y: -y),
    ),
}


@pytest.mark.parametrize("name", SHARED)
def test_a_change_to_the_process_is_never_missed(name, monkeypatch):
    function, change = SHARED[name]
    plain, model = pair(function)
    assert_same(plain, model)
    before = plain(x := torch.randn(3, 16))
    change(monkeypatch)
    assert not torch.equal(plain(x), before)
    assert_same(plain, model)
    assert_same(*pair(function))


def test_a_change_is_found_where_dicts_have_no_versions(monkeypatch):
    monkeypatch.setattr("gemmc.torch.tracing.watch.dicts_have_versions", lambda: False)
    test_a_change_to_the_module_is_never_missed("attribute")


def test_a_branch_on_a_length_or_on_an_arguments_data():
    plain, model = pair(lambda m, x, mask: signed(m, x, not mask.all()))
    for mask in [True, True], [True, False], [True] * 3, [False]:
        assert_same(plain, model, torch.randn(3, 16), torch.tensor(mask))
    plain, model = pair(lambda m, x: signed(m, x, isinstance(x.shape[0], int) and x.shape[0] % 4 > 1))
    for rows in 3, 9, 4, 6, 1, 2:
        assert_same(plain, model, torch.randn(rows, 16))


def test_an_int_that_varies_becomes_a_size():
    plain, model = pair(lambda m, x, start: (m.linear(x)[start:], start + 1))
    for start in range(6):
        assert_same(plain, model, torch.randn(9, 16), start=start)
    assert model._compiled_call_impl._traces <= 3


def _counting(m, x):
    m.count += 1
    return m.linear(x) * m.count


@functools.lru_cache
def _ones(width):
    return torch.ones(width)


COUNTER, RANDOM = itertools.count(), random.Random()
UNTRACEABLE = {
    "it changes 'count'": _counting,
    "it changes a list": lambda m, x: m.kept.append(y := m.linear(x)) or y + sum(m.kept),
    "it writes to a parameter or a buffer": lambda m, x: m.linear(x) + m.total.add_(1),
    "it may read a count": lambda m, x: m.linear(x) + 0 * next(COUNTER),
    "it may read a ndarray": lambda m, x: m.linear(x) * float(m.array[0]),
    "it calls Random.random": lambda m, x: m.linear(x) + 0 * RANDOM.random(),
    "NumPy's random numbers": lambda m, x: m.linear(x) + 0 * np.random.rand(),
    "it calls print": lambda m, x: print("once") or m.linear(x),
    "reads a tensor's data": lambda m, x: signed(m, x, m.linear(x).sum() > 0),
    "nonzero cannot be traced": lambda m, x: m.linear(x)[(x[:, 0] > 0).nonzero()],
    "it keeps a tensor": lambda m, x: _ones.cache_clear() or m.linear(x) + _ones(16),
    "through another view": lambda m, x: (y := m.linear(x), y.view(-1).mul_(2), y + 1)[2],
    "needs a size that varies": lambda m, x: sum(m.linear(x)[at] for at in range(len(x))),
}


@pytest.mark.parametrize("reason", UNTRACEABLE)
def test_code_that_no_trace_can_stand_for_runs_once_for_each_call(reason, capsys):
    array = np.ones(1) if "ndarray" in reason else None
    plain, model = pair(UNTRACEABLE[reason], count=0, kept=[], total=torch.zeros(16), array=array)
    for call in range(5):
        rows = 2 + call * ("varies" in reason)
        assert_same(plain, model, torch.randn(rows, 16), says=reason if call else "")
    assert (model.count, len(model.kept)) == (plain.count, len(plain.kept)) and type(_ones(16)) is torch.Tensor
    assert capsys.readouterr().out.count("once") in (0, 10)


def _in_place(m, x):
    y = m.linear(x)
    y[:, :4] = 1
    y[:, 4:8] += x[:, :4]
    x *= 2
    return y.relu_(), x


def test_writes_in_place_reach_the_arguments():
    plain, model = pair(_in_place)
    assert_same(plain, model)
    assert model(x := torch.ones(3, 16))[1] is x and (x == 2).all()


def test_an_op_that_the_table_lacks_stays_in_its_place_and_is_named():
    plain, model = pair(lambda m, x: m.linear(functional.dropout(m.linear(x).cumsum(0).sort().values, 0.5)))
    for rows in 3, 5:
        assert_same(plain, model, torch.randn(rows, 16), says="is 2 native calls, and leaves to PyTorch cumsum")
    assert {"cumsum", "sort"} <= (ran := ops_run_by(model, torch.randn(7, 16))) and not ran & {"mm", "linear"}


def test_errors_are_eagers_own():
    plain, model = pair(lambda m, x, y: m.linear(x) + y)
    assert_same(plain, model, *torch.randn(2, 3, 16))
    assert_same(plain, model, torch.randn(3, 16), torch.randn(1, 16))
    with pytest.raises(RuntimeError, match="must match the size"):
        model(torch.randn(3, 16), torch.randn(2, 16))
    assert_same(plain, model, torch.randn(0, 16), torch.randn(1, 16), says="")
    assert_same(plain, model, *torch.randn(2, 16, 5).mT)


def test_calls_that_something_else_sees_go_through_the_layers():
    (plain, model), seen = pair(lambda m, x: m.linear(x).tanh()), []
    with torch.enable_grad(), pytest.raises(gemmc.Error, match="has no gradients"):
        model(torch.randn(3, 16)).sum().backward()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        assert_same(plain, model, says="will be traced")
    assert seen[2:] == [model.linear, model]
    with cProfile.Profile(), torch.device("cpu"):
        assert_same(plain, model)


def test_what_the_collector_runs_meanwhile_is_no_part_of_the_trace(monkeypatch):
    times, thresholds = [], gc.get_threshold()
    monkeypatch.setattr("gemmc.process.haste._is_alone", lambda: False)
    plain, model = pair(lambda m, x: [m.linear(x), *([] for _ in range(2000))][0])
    gc.callbacks.append(lambda *_: times.append(time.perf_counter()))
    gc.set_threshold(700)
    try:
        assert_same(plain, model)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
    assert times


def test_threads_trace_and_call_at_once():
    (plain, model), results, x = pair(lambda m, x: m.linear(x).tanh()), [], torch.randn(3, 16)
    threads = [threading.Thread(target=torch.no_grad()(lambda: results.append(model(x)))) for _ in range(4)]
    list(map(threading.Thread.start, threads)), list(map(threading.Thread.join, threads))
    torch.testing.assert_close(results, [plain(x)] * 4)


def test_old_weights_go_as_soon_as_they_are_replaced():
    torch.manual_seed(1)  # since equal weights share a packed copy
    plain, model = pair(lambda m, x: m.linear(x))
    assert_same(plain, model)
    packed = weakref.ref(model._compiled_call_impl.outcome.program.segments[0].layers[0]._executable.constants[0])
    model.load_state_dict({"linear.weight": plain.linear.weight.neg_()})
    assert packed() is None
    assert_same(plain, model)


def test_an_argument_may_be_deeper_than_the_stack():
    (plain, model), chain = pair(lambda model, x, chain: model.linear(x)), []
    for _ in range(2000):
        chain = [chain]
    torch.testing.assert_close(model(x := torch.randn(3, 16), chain), plain(x, chain))


def test_reading_a_packed_weight_in_each_call_does_not_have_every_weight_checked():
    plain, model = pair(lambda model, x: model.linear(x) + model.linear.weight.cumsum(0)[0])
    for _ in range(4):
        epoch, x = changes.epoch, torch.randn(3, 16)
        torch.testing.assert_close(model(x), plain(x))
    assert changes.epoch is epoch
