"""The package as a whole: its layers, its extras and its public face."""

import ast
import inspect
import re
import subprocess
import sys
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

import tinygrad_bp

ROOT = Path(__file__).resolve().parent.parent
# A module may import from its own part, and from the parts in earlier rows.
LAYERS = [
    {"core", "extras"},
    {"ops"},
    {"check", "compiler"},
    {"optim"},
    {"nn"},
    {"viz", "testing", "datasets"},
]
EXTRAS = ["graphviz", "hypothesis", "llvmlite", "matplotlib", "pooch"]
PUBLIC = ["", ".nn", ".optim", ".viz", ".datasets", ".testing"]


def python(code):
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def parts_imported(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    names = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("tinygrad_bp.")}


def test_imports_run_one_way():
    backwards = {}
    for path in ROOT.glob("tinygrad_bp/**/*.py"):
        part = path.relative_to(ROOT).parts[1].removesuffix(".py")
        if part != "__init__":
            row = [part in layer for layer in LAYERS].index(True)
            if found := parts_imported(path).difference({part}, *LAYERS[:row]):
                backwards[path.relative_to(ROOT).as_posix()] = found
    assert backwards == {}
    assert parts_imported(ROOT / "tinygrad_bp/nn/checkpoint.py") == {"core", "optim", "nn"}


def test_importing_loads_nothing_but_numpy_and_the_standard_library():
    loaded = python(
        "import sys, numpy; before = set(sys.modules); from tinygrad_bp import *\n"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    public = {name for name in loaded.split() if name[0] != "_"}
    assert public - sys.stdlib_module_names - {"numpy"} == {"tinygrad_bp"}


def test_each_missing_extra_gives_its_install_command():
    needs = {
        "viz.draw(Value(1.0))": "plot",
        "viz.plot_deltas([[1.0]])": "plot",
        "nn.History([1.0]).plot()": "plot",
        "gradcheck(sigmoid, 1.0).plot()": "plot",
        "datasets.mnist()": "data",
        "from tinygrad_bp import testing; testing.check_op(sigmoid)": "testing",
        "jit(sigmoid, backend='native')(Value([1.0]))": "native",
        "nn.fit(net, [[1.0]], [[1.0]], optimizer=sgd, epochs=1, backend='native')": "native",
    }
    errors = python(
        f"import sys; sys.modules.update(dict.fromkeys({EXTRAS})); from tinygrad_bp import *\n"
        "net = nn.MLP([1, 1]); sgd = optim.SGD(net.parameters(), lr=1.0)\n"
        f"for use in {list(needs)}:\n"
        "    try: exec(use); print('no error')\n"
        "    except ImportError as error: print(error)"
    )
    for (use, extra), error in zip(needs.items(), errors.splitlines(), strict=True):
        assert f'pip install ".[{extra}]"' in error, use
        assert f"\n{extra} =\n" in (ROOT / "setup.cfg").read_text()


def public_names(suffix):
    module = import_module(tinygrad_bp.__name__ + suffix)
    return {name: getattr(module, name) for name in module.__all__}


@pytest.mark.parametrize("suffix", PUBLIC)
def test_every_public_name_has_a_docstring(suffix):
    items = public_names(suffix)
    for name, kind in list(items.items()):
        for member, item in vars(kind).items() if inspect.isclass(kind) else ():
            if member[0] != "_" and (inspect.isfunction(item) or isinstance(item, property)):
                items[f"{name}.{member}"] = item
    assert [name for name, item in items.items() if not item.__doc__] == []


@pytest.mark.parametrize("suffix", PUBLIC)
def test_every_public_name_is_on_the_api_page(suffix):
    page = (ROOT / "docs/api.md").read_text("utf-8")
    prefix = f"{suffix[1:]}." if suffix else ""
    names = [prefix + name for name in public_names(suffix)]
    assert [name for name in names if not re.search(rf"`{re.escape(name)}\b", page)] == []
