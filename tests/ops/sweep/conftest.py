import pytest


@pytest.fixture(params=["cpu", "triton"])
def backend(request):
    return request.param


@pytest.fixture
def place(request, backend):
    """The device on which the back end runs."""
    return request.getfixturevalue("device") if backend == "triton" else "cpu"
