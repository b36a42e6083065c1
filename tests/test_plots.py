import io

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import torch_covshift as cs

matplotlib.use("agg")

NAME = r"$\price in $ {0} <b>"
RANDOM = np.random.default_rng(3)
X, Z = (pd.DataFrame(RANDOM.normal([shift, 0], size=(200, 2)), columns=[NAME, "steady"]) for shift in (0, 1))


@pytest.fixture(scope="module")
def model():
    yield cs.ShiftRegressor().fit(X, X + RANDOM.normal(size=X.shape), Z)
    pyplot.close("all")


def test_column_names_stay_text(model):
    figure = cs.plots.summary(model, Z, Z)
    figure.savefig(io.BytesIO(), format="png")  # the name is no valid formula, so parsing it would raise
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["steady", NAME]
    assert repr(NAME) in str(model.report)
    assert "steady" not in str(model.report).partition("Shifted:")[2]


def test_the_pictures_show_the_fit(model):
    assert sum(bar.get_height() for bar in cs.plots.weights(model).axes[0].patches) == 200
    dots = cs.plots.selection(model).axes[0].lines[1::2]
    assert [dot.get_xdata()[0] for dot in dots] == [kernel.penalty for kernel in model.report.kernels]
    figure, ax = pyplot.subplots()
    assert cs.plots.intervals(model, Z[:50], output=1, ax=ax) is figure
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), np.sort(model.predict(Z[:50])[:, 1]))


def test_infinite_intervals_are_shown_as_such(model):
    legend = cs.plots.intervals(model, Z, coverage=0.9999).axes[0].get_legend()
    assert "infinite (100%)" in [text.get_text() for text in legend.get_texts()]


def test_infinite_intervals_do_not_count_as_covering():
    model = cs.ShiftRegressor(cs.kernels.Linear()).fit(X.assign(flag=0), X.steady)
    title = cs.plots.intervals(model, X.assign(flag=np.arange(200) < 50), X.steady + 9).axes[0].get_title()
    assert title == "Finite 90% intervals cover 0.0% of their labels; 25.0% are infinite"


def test_without_a_target():
    model = cs.ShiftRegressor(cs.kernels.Linear()).fit(X, X.steady)
    assert "no target rows" in str(model.report)
    assert sum(bar.get_height() for bar in cs.plots.weights(model).axes[0].patches) == 200
    with pytest.raises(ValueError, match="without x_target"):
        cs.plots.shift(model)


def test_columns_show_effect_beside_shift(model):
    ax = cs.plots.columns(model).axes[0]
    columns = model.report.columns[::-1]
    assert [label.get_text() for label in ax.get_yticklabels()] == [column.name for column in columns]
    expected = [column.effect / columns[-1].effect for column in columns] + [column.shift for column in columns]
    assert [bar.get_width() for bar in ax.patches] == pytest.approx(expected)


def test_the_pictures_of_a_classifier(model):
    y, y_target = (np.where(part[NAME] + RANDOM.normal(size=200) > 0, "yes", "no") for part in (X, Z))
    classifier = cs.ShiftClassifier(cs.kernels.Linear()).fit(X, y, Z)
    figure = cs.plots.summary(classifier, Z, y_target)
    figure.savefig(io.BytesIO(), format="png")
    covered = classifier.prediction_sets(Z)[np.arange(200), (y_target == "yes").astype(int)].mean()
    assert f"cover {covered:.1%}" in figure.axes[3].get_title() and "Effect" in figure.axes[2].get_title()
    assert "cover 0.0%" in cs.plots.sets(classifier, Z, ["maybe"] * 200).axes[0].get_title()
    assert sum(bar.get_height() for bar in cs.plots.sets(classifier, Z).axes[0].patches) == pytest.approx(1)
    surest = classifier.predict_proba(Z)[:, 1] >= 0.9
    shares = cs.plots.reliability(classifier, Z, y_target).axes[0].lines[0].get_ydata()
    assert shares[-1] == pytest.approx(np.mean(y_target[surest] == "yes"))
    with pytest.raises(TypeError, match=r"plots\.sets"):
        cs.plots.intervals(classifier, Z)
    with pytest.raises(TypeError, match=r"plots\.intervals"):
        cs.plots.sets(model, Z)
