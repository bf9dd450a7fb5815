from pathlib import Path

import pytest
from typer.testing import CliRunner

import cobnut as cn
from cobnut.cli import app

EXAMPLES = Path(__file__).parents[1] / "examples"
MODEL, DATA = EXAMPLES / "eight_schools.py", EXAMPLES / "eight_schools.csv"


def cobnut(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_sample_then_summary(tmp_path):
    sampled = cobnut("sample", MODEL, "--data", DATA, "-o", tmp_path / "fit.nc", "--seed", 1, "--device", "cpu")
    assert sampled.exit_code == 0 and "theta[H]" in sampled.stdout
    assert cn.load(tmp_path / "fit.nc")["mu"].mean().item() == pytest.approx(4.4, abs=0.4)
    assert cobnut("summary", tmp_path / "fit.nc").stdout == sampled.stdout


def test_devices():
    assert cobnut("devices").stdout.startswith("cpu")


@pytest.fixture
def models(tmp_path):
    path = tmp_path / "models.py"
    path.write_text(
        "from cobnut import distributions as D\n"
        "def styled(m): m.param('[red]\\x1b[2J', D.Normal(0, 1))\n"
        "def broken(m): m.param('x').no_such_method()\n"
    )
    return path


def test_names_are_printed_as_text(models):
    assert r"[red]\x1b[2J" in cobnut("sample", f"{models}:styled", "--seed", 1).stdout


def test_an_error_is_one_message(models, tmp_path):
    cases = {
        "styled, broken": ["sample", models],
        "no function 'absent'": ["sample", f"{models}:absent"],
        "models.py, line 3": ["sample", f"{models}:broken"],
        "no model file": ["sample", tmp_path / "absent.py"],
        "takes 'school'": ["sample", MODEL],
        "absent.csv": ["sample", MODEL, "--data", tmp_path / "absent.csv"],
        "nowhere": ["sample", MODEL, "--data", DATA, "-o", tmp_path / "nowhere" / "fit.nc"],
        "one of the input files": ["sample", f"{models}:styled", "-o", models],
        "models.py": ["summary", models],
    }
    for message, arguments in cases.items():
        result = cobnut(*arguments)
        assert result.exit_code == 1 and result.stderr.startswith("Error: ") and message in result.stderr
