import pytest

from service.cli import main
from tests.gpu.support import tiny_model
from tests.support import numerals


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder)
    numerals().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def dedup(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder. Returns its output, or with `fails` its error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=False):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        out, run.errors = capsys.readouterr()
        assert status == int(fails), run.errors
        return run.errors if fails else out

    return run
