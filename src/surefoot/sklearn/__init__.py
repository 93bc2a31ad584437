"""scikit-learn's neighbours and k-means on surefoot: estimators, and a patch for programs."""

from surefoot.sklearn._estimators import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    KNeighborsTransformer,
    LocalOutlierFactor,
    NearestNeighbors,
    RadiusNeighborsClassifier,
    RadiusNeighborsRegressor,
    RadiusNeighborsTransformer,
)
from surefoot.sklearn._kmeans import KMeans
from surefoot.sklearn._patch import patch, unpatch
from surefoot.sklearn._summary import summary

__all__ = [
    "KMeans",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "LocalOutlierFactor",
    "NearestNeighbors",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "RadiusNeighborsTransformer",
    "patch",
    "summary",
    "unpatch",
]
