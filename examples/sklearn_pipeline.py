"""Uses the estimators in pipelines and a grid search, on the wine table that ships with scikit-learn."""

from sklearn.datasets import load_wine
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from daskdim.sklearn import Clusterer, OutlierDetector, Projector


def main() -> None:
    wines, cultivars = load_wine(return_X_y=True)

    grid = {"projector__method": ["nndim", "pca"], "projector__n_components": [2, 4]}
    search = GridSearchCV(make_pipeline(Projector(), KNeighborsClassifier()), grid).fit(wines, cultivars)
    for settings, accuracy in zip(search.cv_results_["params"], search.cv_results_["mean_test_score"]):
        print(f"accuracy {accuracy:.3f} with {settings}")

    labels = make_pipeline(Projector(2), Clusterer(3)).fit_predict(wines)
    print(f"adjusted Rand index of the clusters: {adjusted_rand_score(cultivars, labels):.2f}")

    detector = OutlierDetector(contamination=0.05, threshold_for="new").fit(wines[cultivars == 0])
    print(f"share of the other cultivars flagged: {(detector.predict(wines[cultivars != 0]) == -1).mean():.2f}")


if __name__ == "__main__":
    main()
