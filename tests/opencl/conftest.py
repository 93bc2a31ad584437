import sys

import pytest

if sys.platform == "darwin":
    collect_ignore_glob = ["*.py"]


@pytest.fixture(params=["pocl", pytest.param("card", marks=pytest.mark.gpu)])
def kind(request):
    return request.param
