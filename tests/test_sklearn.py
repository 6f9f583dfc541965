import inspect

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import clustered, table

import daskdim
from daskdim.sklearn import Clusterer, OutlierDetector, Projector

FOR_LABELLED_DATA = {"feature_dims", "variables", "missing", "by", "sample_weights", "feature_weights", "progress"}
FOR_LABELLED_DATA |= {"background", "smooth"}


@parametrize_with_checks([Projector(), OutlierDetector(), Clusterer(3, n_init=2)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("estimator", "fit"),
    [(Projector, daskdim.fit_projection), (OutlierDetector, daskdim.fit_distance), (Clusterer, daskdim.fit_clusters)],
)
def test_estimators_have_the_parameters_and_defaults_of_their_fits(estimator, fit):
    parameters = inspect.signature(fit).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.kind == each.KEYWORD_ONLY}
    own = estimator().get_params()
    defaults = {name: default for name, default in defaults.items() if name not in FOR_LABELLED_DATA}
    # An estimator must work without arguments, so it has a value where the fit has none.
    assert {name for name in defaults if own[name] != defaults[name]} <= {"n_clusters", "contamination"}


def test_estimators_give_the_results_of_the_verbs():
    rows, _ = clustered(300, 6)
    data = table(rows)
    np.testing.assert_allclose(
        Projector(2, estimator="paper", standardize=False).fit_transform(rows),
        daskdim.project(data, "sample", n_components=2, estimator="paper", standardize=False),
    )
    found = daskdim.outliers(data, "sample", contamination=0.1, order=3)
    detector = OutlierDetector(order=3, contamination=0.1).fit(rows)
    np.testing.assert_allclose(-detector.score_samples(rows), found.score)
    np.testing.assert_array_equal(detector.predict(rows) == -1, found.outlier)
    np.testing.assert_array_equal(
        Clusterer(4, n_init=2).fit_predict(rows), daskdim.cluster(data, "sample", n_clusters=4, n_init=2)
    )


def test_all_components_rebuild_the_rows():
    rows, _ = clustered(100, 5)
    projector = Projector(5).fit(rows)
    np.testing.assert_allclose(projector.inverse_transform(projector.transform(rows)), rows, atol=1e-10)


def test_data_frames_keep_their_index_and_must_keep_their_columns():
    frame = pd.DataFrame(clustered(50, 3)[0], index=range(100, 150), columns=["a", "b", "c"])
    projector = Projector(2).set_output(transform="pandas").fit(frame)
    result = projector.transform(frame)
    assert list(result.columns) == ["projector0", "projector1"] and result.index.equals(frame.index)
    with pytest.raises(ValueError, match="feature names"):
        projector.transform(frame[["b", "a", "c"]])


def test_a_threshold_for_new_rows_holds_on_new_rows(rng):
    fitted, new = rng.standard_normal((150, 40)), rng.standard_normal((4000, 40))

    def flagged(threshold_for, **options):
        detector = OutlierDetector(contamination=0.1, threshold_for=threshold_for, **options).fit(fitted)
        return np.mean(detector.predict(new) == -1)

    main = {"order": OutlierDetector().fit(fitted).model_.order}
    assert 0.04 < flagged("new", **main) < 0.2 and flagged("fitted", **main) > 0.4
    assert 0.04 < flagged("new") < 0.2 < flagged("fitted")
    with pytest.raises(ValueError, match="'fitted', 'new'"):
        flagged("old")


@pytest.mark.parametrize("seed", [None, np.int64(3), np.random.RandomState(0)])
def test_every_kind_of_seed_is_taken(seed):
    assert Projector(1, random_state=seed).fit(clustered(30, 3)[0]).components_.shape == (1, 3)


def test_grid_search_over_a_projection():
    pipeline = make_pipeline(Projector(), KNeighborsClassifier())
    search = GridSearchCV(pipeline, {"projector__n_components": [1, 3]}, cv=3, error_score="raise")
    search.fit(*load_wine(return_X_y=True))
    assert search.best_params_ == {"projector__n_components": 3} and search.best_score_ > 0.9


def test_grid_search_over_clusters_in_a_pipeline():
    wines, cultivars = load_wine(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(wines))
    pipeline = make_pipeline(Projector(2), Clusterer(n_init=3))
    search = GridSearchCV(pipeline, {"clusterer__n_clusters": [2, 3]}, scoring="adjusted_rand_score", cv=2)
    search.fit(wines[order], cultivars[order])
    assert search.best_params_ == {"clusterer__n_clusters": 3}
    assert adjusted_rand_score(cultivars, search.predict(wines)) > 0.8


def test_grid_search_over_a_detector(rng):
    along = rng.standard_normal((400, 1))
    rows = along + 0.05 * rng.standard_normal((400, 4))
    rows[::20] += [0.3, -0.3, 0, 0]  # off the line, but near the middle of the cloud
    is_inlier = np.where(np.arange(400) % 20 == 0, -1, 1)
    search = GridSearchCV(OutlierDetector(), {"order": [1, 4]}, scoring="roc_auc", cv=2).fit(rows, is_inlier)
    assert search.best_params_ == {"order": 4} and search.best_score_ > 0.95
