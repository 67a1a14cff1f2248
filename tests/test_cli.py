import re
import subprocess
import sys

import pytest

from keras_stream.cli.demo import draw_shapes
from keras_stream.cli.main import main


def command(*arguments):
    line = [sys.executable, "-m", "keras_stream", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True)


def test_the_demo_learns_its_own_images():
    result = command("demo", "--epochs", 2)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"accuracy: ([\d.]+)%", result.stdout)[1]) > 80
    assert re.search(r"[\d,]+ images/s", result.stdout)


@pytest.mark.backends
def test_the_demo_on_a_folder(tmp_path, capsys):
    draw_shapes(tmp_path, per_class=10)
    assert main(["demo", str(tmp_path), "--epochs", "1", "--size", "16"]) == 0
    assert "Found 30 files belonging to 3 classes" in capsys.readouterr().out


def test_a_failure_is_a_plain_message(tmp_path):
    result = command("demo", tmp_path / "missing")
    assert result.returncode == 1
    assert "does not exist" in result.stderr
    assert "Traceback" not in result.stderr
