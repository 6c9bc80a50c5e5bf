"""Every script in examples/ runs, and those with a claim to make are held to it."""

import re
import runpy
import sys
from pathlib import Path

import pytest

pytest.importorskip("matplotlib")
pytest.importorskip("scipy")
pytest.importorskip("sklearn")

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


@pytest.fixture
def run(users_folder, monkeypatch, capsys):
    def run(name, *args):
        script = str(EXAMPLES / f"{name}.py")
        monkeypatch.setattr(sys, "argv", [script, *args])
        runpy.run_path(script, run_name="__main__")
        return capsys.readouterr().out

    return run


def accuracy(output):
    return float(re.search(r"accuracy.*: ([\d.]+)%", output)[1])


def is_picture(name):
    return Path(name).read_bytes().startswith(b"\x89PNG")


def test_perceptron(run):
    verdicts = [re.sub(r" +\[.*\] +| +", " ", line) for line in run("perceptron").splitlines()]
    assert verdicts == [
        "AND by 2-1 learned",
        "OR by 2-1 learned",
        "XOR by 2-1 not learned",
        "XOR by 2-4-1 learned",
    ]


def test_three_four_one(run):
    costs = re.findall(r"(\d+) updates +cost (\S+)", run("three_four_one"))
    assert [int(updates) for updates, _ in costs] == list(range(0, 50_001, 100))
    assert (costs[0][1], costs[-1][1]) == ("6.978900562e-01", "1.666555622e-04")
    assert is_picture("three_four_one.png")


def test_digits(run):
    assert accuracy(run("digits")) > 95
    assert is_picture("digits.png")


@pytest.mark.parametrize("options", [[], ["--wide"], ["--holdout"]])
def test_mnist(run, options):
    output = run("mnist", "--data", "digits", *options)
    assert accuracy(output) == 100
    assert ("held-out" if "--holdout" in options else "test") in output


def test_mnist_names_a_missing_folder(run):
    with pytest.raises(SystemExit, match="nowhere lacks train-images"):
        run("mnist", "--data", "nowhere")


def test_vanishing_gradients(run):
    ratios = dict(re.findall(r"(?m)^(\w+) .*: (\S+)$", run("vanishing_gradients")))
    assert float(ratios["sigmoid"]) < 1e-4 < 0.1 < float(ratios["relu"])
    assert is_picture("vanishing_gradients.png")


OTHERS = sorted(x.stem for x in EXAMPLES.glob("*.py") if f"test_{x.stem}" not in globals())


@pytest.mark.parametrize("name", OTHERS)
def test_the_others_run_and_pass_their_own_assertions(run, name):
    assert run(name).strip()
