"""What a packed weight holds: a matrix, and for as long as other code has them, the same values as plain tensors."""

from contextlib import suppress
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..passes.core.errors import Error
from .calls import outside_graphs
from .changes import Announcing
from .marks import is_marked
from .matrix import TensorForm, WeightMatrix
from .owners import has_aliases
from .stamps import stamp_of
from .state import Parts, codes_of, parts_of, placeholder, require_unchanged
from .tensors import ordinary_tensors

_MOST_UNPACKED = 512 << 20  # bytes, so that a loop over a model's weights does not leave it all in floats

_unpacked: WeakKeyDictionary["Store", None] = WeakKeyDictionary()  # the oldest first


class _Loan:
    """Tensors that other code may read, keep or write to."""

    def __init__(self, tensors: dict[str, Tensor], are_new: bool = False) -> None:
        """Lends the tensors. `are_new` says that they hold other values than the matrix does."""
        self.tensors = tensors
        self.stamps = None if are_new else self.stamps_now()

    def stamps_now(self) -> list[object]:
        return list(map(stamp_of, self.tensors.values()))

    def overwrite(self, values: dict[str, Tensor]) -> None:
        with ordinary_tensors():
            for name, tensor in self.tensors.items():
                tensor.copy_(values[name])
            self.stamps = self.stamps_now()

    def is_returned(self) -> bool:
        """Whether nothing else can reach their memory. Ask after `stamps_now`, which marks it."""
        return all(is_marked(each.untyped_storage()) and not has_aliases(each) for each in self.tensors.values())


class Store(Announcing):
    """A packed weight's matrix, and the tensors that it has lent.

    Any use of the weight but its layer's own works on lent tensors, and `settle` takes in what was written. It is to a
    packed weight what a storage is to a tensor: `detach` shares it, and setting `data` takes another.
    """

    _announced = frozenset({"matrix", "is_settled"})

    def __init__(self, matrix: WeightMatrix, floats: Tensor | None = None) -> None:
        """Holds `matrix` or, given `floats`, the values in their memory, to be rounded as `matrix` was."""
        self.matrix, self.layout = matrix, matrix.layout
        self.is_settled = True  # whether `matrix` is known to be up to date, with nothing lent
        self.is_shared = False  # whether other processes count on seeing its writes
        self._floats: _Loan | None = None
        self._codes: _Loan | None = None  # with the placeholder, under ""
        self._was_used = self._was_used_before = False  # since the layer's last call, and before that one
        if floats is not None:
            self.layout = TensorForm.of(floats, *matrix.layout.arrangement)
            with ordinary_tensors():
                self._lend(_Loan({"": floats.detach()}, are_new=True))

    def floats(self) -> Tensor:
        """Lends the values as a tensor that stands for them. Give other code an alias of it, not the object itself."""
        if self._codes:
            self._take_in_codes(self._codes)
        loan = self._floats or self._lend(_Loan({"": self.matrix.floats()}))
        self.is_settled, self._was_used = False, True
        return loan.tensors[""]

    def lends(self, floats: Tensor) -> bool:
        """Whether that is an alias of the floats that it has lent."""
        lent = self._floats.tensors[""] if self._floats else None
        return lent is not None and floats.is_cpu and floats.dtype == lent.dtype and floats.is_set_to(lent)

    def parts(self) -> tuple[Tensor, Parts]:
        """Lends quantized values as a state dict has them: the placeholder, and the codes with their parameters."""
        matrix = self.settle()
        with ordinary_tensors():
            self._codes = loan = self._codes or _Loan(parts_of(matrix.codes()) | {"": placeholder()})
            self.is_settled, aliases = False, {part: tensor.detach() for part, tensor in loan.tensors.items()}
        return aliases.pop(""), aliases

    def replace(self, matrix: WeightMatrix, floats: Tensor | None = None) -> None:
        """Takes other values of the same layout, perhaps rounded from `floats`. Lent tensors follow."""
        self._adopt(matrix)
        if (loan := self._floats) and not loan.is_returned():
            loan.overwrite({"": matrix.floats() if floats is None else floats})
        else:
            self._forget_floats()

    def for_call(self) -> WeightMatrix:
        """Settles for a call, but keeps floats that the model's own code reads between calls, to unpack them once."""
        was_used, is_wanted = self._was_used, self._was_used and self._was_used_before
        self._was_used, self._was_used_before = False, was_used
        matrix = self.settle(keeps_floats=is_wanted)
        self.is_settled &= not was_used
        return matrix

    @outside_graphs
    def settle(self, keeps_floats: bool = False) -> WeightMatrix:
        """Takes in any write, frees the tensors that nobody holds any more, and returns the matrix."""
        if loan := self._codes:
            self._take_in_codes(loan)
            self._codes = None if loan.is_returned() else loan
        if loan := self._floats:
            with ordinary_tensors():
                stamps = loan.stamps_now()
            if stamps != loan.stamps:
                self._adopt(self.matrix.revised(loan.tensors[""], self.layout))
                loan.stamps = stamps
            if loan.is_returned() and not keeps_floats:
                self._forget_floats()
        self.is_settled = not (self._floats or self._codes)
        return self.matrix

    @property
    def lent_bytes(self) -> int:
        return sum(each.nbytes for loan in (self._floats, self._codes) if loan for each in loan.tensors.values())

    def _lend(self, loan: _Loan) -> _Loan:
        _make_room()
        self.is_settled, self._floats, _unpacked[self] = False, loan, None
        return loan

    def _adopt(self, matrix: WeightMatrix) -> None:
        """Takes a new matrix. Lent codes are overwritten with the new ones, if those have the same form."""
        if matrix is self.matrix:
            return
        if self.is_shared:
            self._floats = self._codes = None
            raise Error(
                "a write to a packed weight cannot reach the processes that `share_memory` is for, and was undone; "
                "write to a `copy.deepcopy` of the model, or name the layer in optimize's `skip`"
            )
        self.matrix, loan, self._codes = matrix, self._codes, None
        if loan and not loan.is_returned() and matrix.scheme.is_quantized:
            parts = parts_of(matrix.codes()) | {"": placeholder()}
            if _form_of(parts) == _form_of(loan.tensors):
                loan.overwrite(parts)
                self._codes = loan

    def _take_in_codes(self, loan: _Loan) -> None:
        with ordinary_tensors():
            if (stamps := loan.stamps_now()) == loan.stamps:
                return
            self._codes, parts = None, dict(loan.tensors)  # so that a write that is refused is forgotten
            require_unchanged(parts.pop(""))
            matrix = WeightMatrix.of_codes(codes_of(parts), self.layout)
            if not torch.equal(matrix.floats(), self.matrix.floats()):
                self.replace(matrix)
            self._codes, loan.stamps = loan, stamps

    def _forget_floats(self) -> None:
        self._floats = None
        _unpacked.pop(self, None)


def _form_of(tensors: dict[str, Tensor]) -> object:
    return {name: (each.shape, each.dtype) for name, each in tensors.items()}


def _make_room() -> None:
    """Packs the oldest floats again while there are too many. The latest may be in the middle of a write."""
    stores = [store for reference in _unpacked.keyrefs() if (store := reference())]
    excess = sum(store.lent_bytes for store in stores) - _MOST_UNPACKED
    for store in stores[:-1]:
        if excess <= 0:
            return
        excess -= store.lent_bytes
        _unpacked.pop(store, None)
        with suppress(Error):  # values that cannot be rounded stay as they are, and the layer's call says so
            store.settle()
