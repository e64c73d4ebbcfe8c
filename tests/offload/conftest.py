import pytest
from support.weights import save_layers


@pytest.fixture
def model(tmp_path):
    """The path of a file with `LAYERS` square matrices."""
    return save_layers(tmp_path / "model.safetensors")
