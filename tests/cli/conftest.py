import pytest

from capsnet.cli.app import run


@pytest.fixture
def capsnet_command(capsys, monkeypatch, tmp_path):
    """Run a command in this process, in an empty folder. Returns its status, its output and its remarks."""
    monkeypatch.chdir(tmp_path)

    def command(*words):
        monkeypatch.setattr("sys.argv", ["capsnet", *map(str, words)])
        return (run(list(map(str, words))), *capsys.readouterr())

    return command
