import pytest

from tests.commands.jobs import write_job


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("XSP_BACKEND", "torch-cpu")
    monkeypatch.chdir(tmp_path)
    return write_job(tmp_path)
