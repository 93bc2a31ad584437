import pytest

from surefoot.sklearn import unpatch


@pytest.fixture(autouse=True)
def _leave_sklearn_unpatched():
    yield
    unpatch()
