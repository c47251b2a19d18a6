"""The base class of the estimators, and their convergence warning."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import sklearn.exceptions
from sklearn.base import BaseEstimator

from .._core import failure
from .._core.result import Result, Status
from .._jax.module import Module


class ConvergenceWarning(failure.ConvergenceWarning, sklearn.exceptions.ConvergenceWarning):
    """A warning that a filter on either library's ``ConvergenceWarning`` catches."""


def report(result: Result, tol: Any, explain: Callable[[Status, Result], str]) -> None:
    """Warn of a failed fit, using the estimators' parameter names."""

    def explain_with_max_iter(status: Status, result: Result) -> str:
        return explain(status, result).replace("max_steps", "max_iter")

    failure.report(result, "warn", tol, explain_with_max_iter, ConvergenceWarning)


class Estimator(BaseEstimator):
    """An estimator whose terms, losses, kernels and solvers have nested parameters, as in ``penalty__weight``."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        params = super().get_params(deep)
        modules = {name: value for name, value in params.items() if deep and isinstance(value, Module)}
        return params | {f"{name}__{key}": value for name in modules for key, value in _fields(modules[name]).items()}

    def set_params(self, **params: Any) -> Self:
        super().set_params(**{key: value for key, value in params.items() if "__" not in key})
        nested: dict[str, dict[str, Any]] = {}
        for key in (key for key in params if "__" in key):
            name, _, field = key.partition("__")
            nested.setdefault(name, {})[field] = params[key]
        for name, fields in nested.items():
            module = getattr(self, name, None)
            unknown = fields.keys() - _fields(module).keys()
            if hasattr(module, "set_params"):
                module.set_params(**fields)  # type: ignore[union-attr]
            elif unknown:
                raise ValueError(
                    f"Invalid parameter {name}__{min(unknown)}. Valid ones are {sorted(self.get_params())}."
                )
            else:  # a Module is immutable
                setattr(self, name, dataclasses.replace(module, **fields))  # type: ignore[type-var]
        return self


def _fields(module: Any) -> dict[str, Any]:
    fields = dataclasses.fields(module) if isinstance(module, Module) else ()  # type: ignore[arg-type]
    return {field.name: getattr(module, field.name) for field in fields}
