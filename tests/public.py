"""The public interface as text. After a deliberate change: ``python -m tests.public > tests/public.txt``."""

import enum
import inspect

import jaxopt_lite as jl


def exports():
    """Every exported object, by its name below ``jl``."""
    top = {name: getattr(jl, name) for name in [*jl.__all__, "estimators", "plot"]}
    modules = {name: module for name, module in top.items() if inspect.ismodule(module)}
    return top | {f"{prefix}.{name}": getattr(m, name) for prefix, m in modules.items() for name in m.__all__}


def signature(function):
    """Without annotations, whose text changes with the versions of Python and JAX."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def members(cls):
    """The public methods and properties that this package gives the class."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("jaxopt_lite")]
    for name in sorted({name for base in ours for name in vars(base) if name == "__call__" or name[0] != "_"}):
        member = inspect.getattr_static(cls, name)
        if inspect.isfunction(member):
            yield f"{name}{signature(member)}"
        elif isinstance(member, property):
            yield name


def lines():
    for name, thing in sorted(exports().items()):
        if inspect.ismodule(thing):
            yield name
        elif not inspect.isclass(thing):
            yield f"{name}{signature(thing)}"
        elif issubclass(thing, enum.Enum):
            yield from (f"{name}.{member.name} = {member.value}" for member in thing)
        else:  # a pickle names the class by its module, so that is pinned too
            call = signature(thing) if inspect.isfunction(thing.__init__) else ""
            base = f", a {thing.__base__.__name__}" if issubclass(thing, Exception) else ""
            yield f"{name}{call} in {thing.__module__}{base}"
            yield from (f"{name}.{member}" for member in members(thing))


if __name__ == "__main__":
    print(*lines(), sep="\n")
