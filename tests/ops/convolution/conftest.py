import pytest
import torch


@pytest.fixture
def nan_in_fresh_memory():
    """Whatever is read before it is written then spoils the result."""
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True)  # the public function imports the whole compiler
    yield
    torch._C._set_deterministic_algorithms(before)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
