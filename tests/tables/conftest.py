import pytest

from tests.tables.helpers import LIBRARIES, MAKERS


@pytest.fixture(params=list(MAKERS))
def make(request):
    """Builds a frame from a dict of columns, in each library in turn."""
    return MAKERS[request.param]


@pytest.fixture(params=list(LIBRARIES))
def load(request):
    """Converts a PyArrow table to each library and storage in turn."""
    return LIBRARIES[request.param]
