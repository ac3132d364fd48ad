"""Every public function, class and method has an example in its docstring, and the example runs."""

import doctest
import inspect
import shutil
from functools import cache

import numpy as np
import pytest

import cbmflow
from cbmflow import explain
from cbmflow.model import ConceptModel

# Add a function or a class here. A class brings each public method that it defines.
PUBLIC = [
    *filter(inspect.isfunction, (getattr(explain, name) for name in explain.__all__)),
    cbmflow.SparseHead,
    cbmflow.ConceptBottleneck,
]
# The names that every example may use. A method's example may also use those that its class's example made.
GLOBALS = {"np": np, "cbmflow": cbmflow}


def public_methods(cls):
    """Not those that it inherits, nor those that scikit-learn adds to it, such as `set_fit_request`."""
    members = (getattr(cls, name) for name in vars(cls) if not name.startswith("_"))
    return [member for member in members if inspect.isroutine(member) and member.__module__ == cls.__module__]


def cases():
    for public in PUBLIC:
        yield pytest.param(public, None, id=public.__qualname__)
        if inspect.isclass(public):
            for method in public_methods(public):
                yield pytest.param(method, public, id=method.__qualname__)


@cache
def run_example(documented, owner):
    """The names that the example leaves behind. It is cached, so that a class's example runs once."""
    names = run_example(owner, None) if owner else GLOBALS
    return run_with(documented, names)


def run_with(documented, names):
    test = doctest.DocTestParser().get_doctest(documented.__doc__ or "", dict(names), documented.__qualname__, None, 0)
    assert test.examples, f"{documented.__qualname__} has no >>> example in its docstring"
    report = []
    result = doctest.DocTestRunner(verbose=False).run(test, out=report.append, clear_globs=False)
    assert not result.failed, "".join(report)
    return test.globs


@pytest.mark.parametrize(("documented", "owner"), list(cases()))
def test_the_docstring_has_an_example_that_runs(documented, owner):
    run_example(documented, owner)


def test_the_examples_of_the_pipeline_and_of_a_model_run(trained, monkeypatch):
    shutil.copy(trained.photos / "stop sign" / "001.jpg", trained.root / "stop.jpg")
    monkeypatch.chdir(trained.root)
    for name, value in trained.env.items():
        monkeypatch.setenv(name, value)
    functions = [public for name in cbmflow.__all__ if (public := getattr(cbmflow, name)) not in PUBLIC]
    for documented in (*functions, ConceptModel, *public_methods(ConceptModel)):
        run_with(documented, GLOBALS | {"model": cbmflow.load("models:/cbmflow/1")})
