import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

from tinygrad_bp import Value, nn, sigmoid, viz

graphviz = pytest.importorskip("graphviz")
plt = pytest.importorskip("matplotlib.pyplot")
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


@pytest.fixture(autouse=True)
def never_shown(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda *_: pytest.fail("a plot called show()"))
    yield
    plt.close("all")


def rendered_lines(graph):
    svg = ElementTree.fromstring(graph.pipe("svg"))
    return [text.text for text in svg.iter("{http://www.w3.org/2000/svg}text")]


def test_shows_names_ops_shapes_numbers_and_then_gradients():
    w = Value([0.5, -1.0], name="weights")
    cost = sigmoid(np.array([2.0, 1.0]) @ w)
    before = viz.draw(cost)
    assert isinstance(before, graphviz.Digraph)
    for part in ("weights", "matmul", "sigmoid", "shape (2,)", "data [0.5, -1]", "[2, 1]"):
        assert part in before.source
    assert "grad " not in before.source
    cost.backward()
    assert "grad [0.5, 0.25]" in viz.draw(cost).source


def test_a_shared_value_is_drawn_once_with_the_numbers_that_forward_saw():
    x = Value(3.0, name="shared")
    y = x * x
    x.data = 7.0
    source = viz.draw(y).source
    assert (source.count("shared"), source.count("->")) == (1, 3)
    assert "data 3" in source and "data 7" not in source and "Cut" not in source


@needs_dot
@pytest.mark.parametrize(
    "name", ['say "a"', "<b>x</b>", "a\\", "\\N\\l\\n", '\\"', "权重", "{a|b}", "&lt; &", "a:b"]
)
def test_names_stay_text(name):
    assert name in rendered_lines(viz.draw(Value(1.0, name=name) + 1))


@needs_dot
def test_control_characters_and_long_names_still_render():
    lines = rendered_lines(viz.draw(Value(1.0, name="a\0\nb") * Value(2.0, name="x" * 100_000)))
    assert "a\\x00\\nb" in lines and max(map(len, lines)) <= 60


def chain():
    value = Value(1.0)
    for _ in range(5000):
        value = value + 1
    return value


@pytest.mark.parametrize(
    "build",
    [
        chain,
        lambda: np.stack([Value(1.0) for _ in range(5000)]),
        lambda: np.stack([Value(1.0)] * 5000),
    ],
)
def test_a_large_graph_is_cut_with_a_note(build):
    source = viz.draw(build()).source
    assert "Cut to" in source and "dashed" in source
    assert source.count("->") <= 300


@needs_dot
def test_a_weight_shared_along_a_chain_does_not_stall_graphviz():
    state = weight = Value(1.0, name="weight")
    for _ in range(300):
        state = state * weight
    graph = viz.draw(state)
    assert "nslimit" in graph.source and "weight" in rendered_lines(graph)


def test_an_index_reads_as_it_was_written():
    assert "(1:, ::2, 0)" in viz.draw(Value(np.ones((2, 2, 2)))[1:, ::2, 0]).source


@needs_dot
def test_saves_pictures_and_shows_in_a_notebook(tmp_path):
    for name, start in (("g.png", b"\x89PNG"), ("g.svg", b"<?xml"), ("g.pdf", b"%PDF")):
        graph = viz.draw(Value(1.0) * 2, tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(start)
    assert "<svg" in graph._repr_mimebundle_()["image/svg+xml"]


def test_without_the_program_dot_saves_and_the_rest_say_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    viz.draw(Value(1.0, name="权重"), tmp_path / "g.dot")
    assert "权重" in (tmp_path / "g.dot").read_text("utf-8")
    with pytest.raises(RuntimeError, match="apt install graphviz"):
        viz.draw(Value(1.0), tmp_path / "g.svg")
    assert not (tmp_path / "g.svg").exists()
    graph = viz.draw(Value(1.0))
    for show in (graph._repr_mimebundle_, lambda: graph.render(tmp_path / "g", format="png")):
        with pytest.raises(graphviz.ExecutableNotFound, match="apt install graphviz"):
            show()


def test_bad_arguments(tmp_path):
    with pytest.raises(TypeError, match="takes a Value"):
        viz.draw(np.ones(2))
    with pytest.raises(ValueError, match="format"):
        viz.draw(Value(1.0), tmp_path / "graph")
    with pytest.raises(TypeError, match="nn.deltas"):
        viz.plot_deltas(nn.MLP([1, 1]))


def test_history_plots_both_curves_on_the_axes_given():
    history = nn.History([1.0, 0.1, 0.01], [2.0, 0.3, 0.2])
    ax = plt.subplots()[1]
    assert history.plot(ax) is ax
    curves = {line.get_label(): list(line.get_ydata()) for line in ax.lines}
    assert curves == {"training": history.loss, "validation": history.val_loss}
    assert list(ax.lines[0].get_xdata()) == [1, 2, 3] and ax.get_yscale() == "log"
    assert repr(history) == "History(epochs=3, loss=0.01, val_loss=0.2, backend='eager')"


@pytest.mark.parametrize("costs", [[], [1.0], [5.0, 0.0], [1.0, -100.0]])
def test_costs_that_a_log_scale_would_hide_get_a_linear_one(costs):
    assert nn.History(costs).plot().get_yscale() == "linear"


def test_plot_deltas_shows_the_root_mean_square_however_small():
    ax = viz.plot_deltas([np.full((3, 2), -1e-200), np.array([[1.0, -7.0]])], label="net")
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [1e-200, 5])
    assert ax.get_yscale() == "log"
    assert viz.plot_deltas([np.ones(1)], ax) is ax and len(ax.lines) == 2
