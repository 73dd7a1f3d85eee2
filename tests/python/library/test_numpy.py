"""NumPy arrays in, and NumPy arrays out."""

import numpy as np
import pytest
import torch

from sparring import Banded, chain, matmul
from sparring._operator.arrays import view_as_tensor

pytestmark = [pytest.mark.glue, pytest.mark.filterwarnings("error")]


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def in_a_record(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


VIEWABLE = {"plain": np.copy, "read-only": read_only, "fortran": np.asfortranarray}
FORMS = VIEWABLE | {
    "reversed": lambda array: array[..., ::-1].copy()[..., ::-1],
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "record": in_a_record,
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def arrays(*shapes, dtype=np.float64):
    generator = np.random.default_rng(0)
    return [generator.normal(size=shape).astype(dtype) for shape in shapes]


@each_form
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_products(form, dtype):
    a, b = arrays((2, 3, 4), (4, 5), dtype=dtype)
    terms = a.astype(np.float64)[..., None] + b
    out = matmul(form(a), form(b), "log")
    assert type(out) is np.ndarray
    assert out.dtype == dtype
    np.testing.assert_allclose(out, np.log(np.exp(terms).sum(-2)), atol=8 * np.finfo(dtype).eps)
    best, indices = matmul(a=form(a), b=form(b), semiring="max_plus", return_indices=True)
    np.testing.assert_array_equal(best, terms.max(-2).astype(dtype))
    np.testing.assert_array_equal(indices, terms.argmax(-2))


@each_form
@pytest.mark.parametrize("function", [chain.log_partition, chain.marginals, chain.viterbi, chain.sample, chain.entropy])
def test_chains(form, function):
    emissions, transitions, initial, gaps = arrays((2, 5, 3), (3, 3), (3,), (2, 5))
    results = []
    for convert in (form, torch.from_numpy):
        torch.manual_seed(0)
        out = function(convert(emissions), convert(transitions), initial=convert(initial), mask=convert(gaps > -1))
        results.append(out if isinstance(out, tuple) else (out,))
    for got, want in zip(*results, strict=True):
        assert type(got) is np.ndarray
        np.testing.assert_allclose(got, want.numpy(), atol=1e-12)


@pytest.mark.parametrize("form", [*VIEWABLE.values(), lambda array: np.broadcast_to(array, (2, 3, 4))])
def test_what_pytorch_can_view_is_not_copied(form):
    array = form(*arrays((3, 4)))
    assert view_as_tensor("a", array).data_ptr() == array.ctypes.data


def test_a_band_of_arrays_gives_arrays():
    dense, emissions = arrays((5, 5), (2, 4, 5))

    def results(dense, emissions):
        band = Banded.from_dense(dense, 1, 2)
        square, indices = matmul(band, Banded(band.data, 1, 2), "max_plus", return_indices=True)
        own = band.data, band.mT.data, band.to_dense(-np.inf), square.data, indices.data
        return *own, matmul(dense, band, "log"), chain.log_partition(emissions, band, lengths=[4, 2])

    wanted = results(torch.from_numpy(dense), torch.from_numpy(emissions))
    for got, want in zip(results(read_only(dense), emissions), wanted, strict=True):
        assert type(got) is np.ndarray
        np.testing.assert_array_equal(got, want.numpy())
    with pytest.raises(TypeError, match="b: expected a NumPy array"):
        matmul(dense, Banded(torch.zeros(5, 1), 0, 0), "log")


def test_vectors_and_empty_arrays():
    assert matmul(np.zeros(3), np.ones(3), "max_plus") == 1
    np.testing.assert_array_equal(matmul(np.zeros((2, 0)), np.zeros((0, 1)), "log"), [[-np.inf], [-np.inf]])


@pytest.mark.parametrize(
    "a, b, message",
    [
        (np.zeros(2), torch.zeros(2), "b: expected a NumPy array"),
        (torch.zeros(2), np.zeros(2), "b: expected a tensor, got ndarray"),
        (np.zeros(2, int), np.zeros(2, int), "a: expected float32"),
        (np.zeros(2), np.array(["x", "y"]), "b: expected an array of floats"),
        (np.ma.zeros(2), np.zeros(2), "a: expected a plain array"),
    ],
)
def test_bad_arrays_are_named(a, b, message):
    with pytest.raises(TypeError, match=message):
        matmul(a, b, "log")
