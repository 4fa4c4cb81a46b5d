import pytest

from tests.conftest import BACKENDS


@pytest.fixture(params=[name for name in BACKENDS if name.startswith("torch")])
def backend(request):
    return request.param
