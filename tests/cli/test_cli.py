from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

import cobnut as cn
from cobnut._cli import app
from cobnut._cli.output import write_table

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL, DATA = EXAMPLES / "eight_schools.py", EXAMPLES / "eight_schools.csv"


def cobnut(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_sample_then_summary(tmp_path):
    sampled = cobnut("sample", MODEL, "--data", DATA, "-o", tmp_path / "fit.nc", "--seed", 1, "--device", "cpu")
    assert sampled.exit_code == 0 and "theta[H]" in sampled.stdout
    assert cn.load(tmp_path / "fit.nc")["mu"].mean().item() == pytest.approx(4.4, abs=0.4)
    assert cobnut("summary", tmp_path / "fit.nc").stdout == sampled.stdout


def test_ess_runs_on_to_its_limit():
    options = "--draws", 100, "--ess", 1e5, "--max-draws", 300, "--seed", 1, "--device", "cpu"
    sampled = cobnut("sample", MODEL, "--data", DATA, *options)
    assert sampled.exit_code == 0 and "4 chains of 300 draws" in sampled.stdout
    assert "stopped at max_draws=300 before reaching ess=100,000" in sampled.stderr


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


@pytest.mark.slow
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


CLEAN = "shop,Net Sales,x\nZürich,1.5,1\nNone,2.25,2\n=1+1,0.5,3\nZürich,1.25,4\n"
SAVED = {
    "excel": "\ufeffSales 2026;;\r\n;;\r\n SHOP ;net.sales;X\r\n"
    "Zürich;1,5;1\r\nNone;2,25;2\r\n;;\r\n=1+1;0,5;3\r\nZürich;1,25;4\r\n",
    "tabs": CLEAN.replace(",", "\t").replace("ü", "u\u0308"),
}


@pytest.fixture
def sales(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("clean.csv").write_text(CLEAN, encoding="utf-8")
    Path("model.py").write_text(
        "from cobnut import distributions as D\n"
        "def model(m, shop, x, net_sales):\n"
        "    mean = m.param('level', D.Normal(0, 1), dims='shop')[shop] + x / 9\n"
        "    m.observe('=sales', D.Normal(mean, 1), net_sales)\n"
    )
    return lambda *more: cobnut("sample", "model.py", "--seed", 1, "--draws", 50, "--device", "cpu", "--data", *more)


@pytest.mark.slow
def test_every_option_that_an_error_advises_is_a_flag(sales):
    Path("days.csv").write_text("shop,x,net sales\n1/2/2024,1,10\n3/2/2024,1,20\nTotal,2,30\n")
    assert "Pass --totals 'drop' to leave" in sales("days.csv").stderr
    assert "--dayfirst or --monthfirst, or pass --text-dates" in sales("days.csv", "--totals", "drop").stderr
    assert "level[2024-03-02]" in sales("days.csv", "--totals", "drop", "--monthfirst").stdout


def test_a_name_is_one_text_cell_whatever_the_separator(tmp_path):
    write_table(pd.DataFrame({"mean": [0.5, 2.0]}, index=["a;=1+1", "=2"]), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text("utf-8-sig").splitlines()[1:] == ['"a;=1+1",0.5', '"\'=2",2.0']


@pytest.mark.slow
def test_files_as_people_save_them_give_the_same_fit(sales):
    clean = sales("clean.csv").stdout
    assert "level[None]" in clean and "level[Zürich]" in clean
    for name, text in SAVED.items():
        Path(name).write_bytes(text.encode())
        assert sales(name).stdout == clean
    Path("old.csv").write_bytes(CLEAN.encode("cp1252"))
    assert sales("old.csv").stdout == clean
    assert sales("old.csv", "--encoding", "cp1252").stdout == clean
    Path("two.csv").write_text("shop;net sales;x\na;1.200;1\n")
    assert "'net sales' has '1.200'" in sales("two.csv").stderr and "--decimal" in sales("two.csv").stderr
    assert sales("two.csv", "--decimal", ".").exit_code == 0
    pytest.importorskip("pyarrow")
    pd.read_csv("clean.csv", keep_default_na=False).set_index("shop").to_parquet("clean.PARQUET")
    assert sales("clean.PARQUET").stdout == clean
    Path("bad.parquet").write_text(CLEAN, encoding="utf-8")
    assert "not a sound Parquet file" in sales("bad.parquet").stderr


def test_store_resume_and_predict(sales):
    first = sales("clean.csv", "--store", "run", "--stan-csv", "stan")
    assert first.stdout == sales("clean.csv", "--store", "run", "--resume").stdout == cobnut("summary", "run").stdout
    assert "Pass --resume" in sales("clean.csv", "--store", "run").stderr and Path("stan/chain-4.csv").exists()
    Path("new.csv").write_text("Shop;X\nBern;900\nNone;0\n")
    predict = ["predict", "model.py", "run", "--data", "new.csv"]
    assert "--new-levels sample" in cobnut(*predict).stderr
    assert cobnut(*predict, "--new-levels", "sample", "--seed", 1, "-o", "out.csv").exit_code == 0
    table = pd.read_csv("out.csv", index_col="name")
    assert table.loc["'=sales[0]", "mean"] == pytest.approx(100, abs=0.5) and "level[Bern]" in table.index
    assert cobnut("predict", "model.py", "run", "-o", "out.nc").exit_code == 0
    assert cn.load("out.nc")["=sales"].shape == (4, 50, 4)
    errors = {
        "needs --store": ["sample", "model.py", "--resume"],
        "one of the input files": ["predict", "model.py", "out.nc", "-o", "out.nc"],
        "does not name an image": ["plot", "run", "-o", "plot.txt"],
        "--kind='bars'": ["plot", "run", "-o", "plot.png", "--kind", "bars"],
        "no such file": ["plot", "absent.nc", "-o", "plot.png"],
    }
    for message, arguments in errors.items():
        result = cobnut(*arguments)
        assert result.exit_code == 1 and result.stderr.startswith("Error: ") and message in result.stderr
