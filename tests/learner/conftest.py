import pytest


@pytest.fixture
def features(tmp_path, monkeypatch):
    """The folder in which image features are cached, empty at first."""
    monkeypatch.setattr("trees.vision.tower.FOLDER", tmp_path / "features")
    return tmp_path / "features"
