"""Data as people hold it gives the model of a clean array, or a refusal that names the cause."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.experimental import sparse

import jaxopt_lite as jl

pytestmark = pytest.mark.default_precision

X = np.random.default_rng(0).normal(size=(40, 2))
X = X[abs(X @ [2, -1]) > 0.3][:20]
Y = X @ [2, -1]
STAMPS = 1.7e12 + np.linspace(0, 2e4, 20)


def logistic(X, y):
    return jl.risk.fit(X, y, loss=jl.losses.Logistic(), penalty=jl.terms.SquaredL2(1e-3))


def linear_svm(X, y):
    return jl.svm.fit(X, y, C=100)


CLASSIFIERS = pytest.mark.parametrize("fit", [logistic, linear_svm])


def line(x, t, y):
    return x * t - y


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jl.least_squares(line, 0.0, (np.arange(3), 2**31 * np.arange(3))), r"args\[1\] holds int.*float64"),
        (lambda: jl.least_squares(line, 0.0, (STAMPS, Y)), r"args\[0\] varies by 2e\+04.*float64"),
        (lambda: jl.risk.fit(np.column_stack([Y, STAMPS]), Y), r"Column 1 of X varies.*Subtract its mean.*float64"),
        (lambda: jl.risk.fit(STAMPS.astype(int)[:, None], Y), "Column 0 of X varies"),
        (lambda: jl.risk.fit(X * 1e-60, Y), "Column 0 of X varies"),
        (lambda: jl.svm.fit_regression(X, STAMPS), "y varies"),
        (lambda: jl.risk.fit(np.ma.masked_less(X, 0), Y), "X is a masked array"),
        (lambda: jl.svm.fit(X, np.ma.masked_less(np.sign(Y), 0)), "y is a masked array"),
        (lambda: jl.least_squares(line, 0.0, (np.ma.masked_less(Y, 0), Y)), r"args\[0\] is a masked array"),
        (lambda: jl.terms.L1(np.ma.masked_less([1, 2], 2)), "weight is a masked array"),
        (
            lambda: jl.minimize_stochastic(line, 0.0, {"t": STAMPS.astype(int)}, key=np.zeros(2, np.uint32)),
            r"data\['t'\] holds integers",
        ),
    ],
)
def test_what_32_bits_or_jax_would_lose_is_refused(call, message, compilations):
    with pytest.raises(ValueError, match=message):
        call()

    assert not compilations


@pytest.mark.parametrize(
    "convert",
    [
        lambda a: a.astype(">f8"),
        lambda a: a.astype(np.longdouble),
        lambda a: np.ma.masked_less(a, -100),
    ],
    ids=["big-endian", "long double", "nothing masked"],
)
def test_unusual_arrays(convert):
    np.testing.assert_allclose(jl.risk.fit(convert(X), convert(Y)).coef, [2, -1], rtol=1e-5)
    assert jl.least_squares(line, convert(np.ones(1)), (convert(Y), convert(3 * Y))).x == pytest.approx(3)


def test_large_whole_targets_and_columns_that_float32_harmlessly_flattens():
    ones = (X[:, :1] + 1) - X[:, :1]

    model = jl.risk.fit(np.hstack([X[:, :1], ones, 1e-60 * X[:, 1:]]), (1e10 * X[:, 0]).astype(int))

    assert np.ptp(ones) > 0
    assert model.coef[0] == pytest.approx(1e10, rel=1e-5)


@pytest.mark.parametrize("kind", [sparse.BCOO, sparse.BCSR])
def test_jaxs_sparse_matrices(kind):
    matrix = kind.fromdense(jnp.asarray(X * (X > 0)), nse=40)

    model = jl.risk.fit(matrix, (X * (X > 0)) @ [2, -1])

    np.testing.assert_allclose(model.coef, [2, -1], rtol=1e-4)
    np.testing.assert_allclose(model.predict(matrix), model.predict(X * (X > 0)), atol=1e-5)


@CLASSIFIERS
def test_a_dataframe_is_read_by_its_column_names(fit):
    frame = pd.DataFrame(X, columns=["a", "b"])
    model = pickle.loads(pickle.dumps(fit(frame, Y > 0)))

    np.testing.assert_array_equal(model.predict(frame[["b", "a"]]), Y > 0)
    np.testing.assert_array_equal(model.predict(X), Y > 0)
    with pytest.raises(ValueError, match=r"columns \['a', 'b'\], but X has \['a', 'c'\]"):
        model.predict(frame.rename(columns={"b": "c"}))


@CLASSIFIERS
@pytest.mark.parametrize(
    "classes", [[False, True], ["2", "10"], ["no", "yes"], [2**40, 2**40 + 1], [1e12, 1e12 + 1]], ids=str
)
def test_labels_come_back_as_they_were_given(fit, classes):
    y = np.array(classes)[(Y > 0).astype(int)]

    model = jax.jit(lambda model: model)(pickle.loads(pickle.dumps(fit(X, pd.Series(y)))))

    assert model.predict(X).tolist() == y.tolist()
    assert model.classes.tolist() == classes and type(model.predict(X).tolist()[0]) is type(classes[0])


@pytest.mark.slow
def test_several_named_classes_along_a_path():
    y = np.array(["low", "middle", "high"])[np.digitize(Y, [-1, 1])]

    models = jl.risk.path(X, y, loss=jl.losses.Multinomial(), penalty=jl.terms.SquaredL2(), scales=[1, 1e-4])

    np.testing.assert_array_equal(models.predict(X)[1], y)
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(models.predict)(X)
