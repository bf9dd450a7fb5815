"""The page agrees with the results, and says what they show."""

import json
from xml.etree import ElementTree

import pytest

from benchmarks import results
from benchmarks.__main__ import LEFT_OUT, PARTS
from benchmarks.report import nuts, page, tables
from benchmarks.report.__main__ import main
from benchmarks.workloads import PEERS, POSTERIORS
from tests.benchmarks.rows import contest, failed, side, timed


@pytest.fixture
def block(tmp_path):
    def filled(name, rows, device="cpu"):
        path = tmp_path / "page.md"
        path.write_text(f"<!-- table {name} -->\nkept\n<!-- end -->")
        return page.render({device: rows}, path)[path]

    return filled


def line(text, holding):
    (found,) = (each for each in text.splitlines() if holding in each)
    return found


def test_the_page_and_its_plots_agree_with_the_committed_results():
    for path, text in page.render(results.read_folder(results.FOLDER)).items():
        assert path.read_text(encoding="utf-8") == text, "Run python -m benchmarks.report."


def test_every_part_has_a_table_and_a_place_on_the_page():
    assert {*tables.TABLES, "nuts"} == set(PARTS)
    names = {f"{name}-{device}" for name in (*PARTS, *nuts.TABLES) for device in PEERS}
    names -= {f"{part}-{device}" for device, parts in LEFT_OUT.items() for part in parts}
    names |= {"targets", "losses", "failures", "operations-cpu2", "inverse-cpu2"}
    assert sorted(page.BLOCK.findall(page.PAGE.read_text(encoding="utf-8"))) == sorted(names)


def test_a_block_without_results_is_left_alone(block):
    rows = [timed("gp", "30 x 3", 1.0, 2.0), failed("inverse", "a")]
    assert "kept" in block("inverse-cpu", rows)
    assert "kept" in block("gp-cuda", rows)
    assert "1 core of Some CPU; cobnut 0.1.0, torch 2.13.0; 2030-01-01" in block("gp-cpu", rows)
    assert "`RuntimeError: it \\| broke`" in block("failures", rows)


def test_a_lead_never_joins_two_runs(block):
    rows = [contest("arK", "stanli", side(100), side(10)), contest("arK", "nutpie", side(400), side(20), day=2)]
    text = block("leads-cpu", rows)
    assert line(text, "| arK") == "| arK | 10.0 | 20.0 | **10.0** | a, b |"
    assert "- Run b: " in text


def test_doubtful_leads_are_marked(block):
    stopped = {"runs": [], "cold": [], "stopped_after": 100}
    rows = [
        contest("arK", "numpyro", side(100), side(1, rhat=2.0)),
        contest("kidiq", "numpyro", side(100), side(25), shortened=True),
        contest("sblrc", "numpyro", side(1000), stopped, chains=10),
        contest("sblrc", "cmdstan", side(1000), None),
    ]
    text = block("leads-cpu", rows)
    assert "**100‡**" in line(text, "| arK")
    assert "**4.00\\***" in line(text, "| kidiq")
    assert "no such model | over 2.50† |" in line(text, "| sblrc")  # 10,000 draws give at most 40,000.
    assert "over 10.0\\*†‡ (of 3)" in line(text, "geometric mean")
    assert "over 3.16\\*† (of 2)" in line(text, "chains agree")
    assert "not reached: R-hat 2.000" in line(block("cold-cpu", rows), "| arK")
    assert "under 400" in block("nuts-cpu", rows)


def test_targets_are_met_short_or_open(block):
    rows = [contest(model, peer, side(80), side(10)) for model in POSTERIORS for peer in PEERS["cpu"]]
    rows += [contest("diamonds", "numpyro-dense", side(80), side(8000))]  # Not a default.
    assert line(block("targets", rows), "defaults, geometric mean | at least 5 |").endswith("| 8.00 | met |")
    assert line(block("targets", rows[1:]), "mean | at least 5 |").endswith("(74 of 75 comparisons) | met so far |")
    rows[0] = contest("eight_schools", "cmdstan", side(80), side(100, rhat=2.0))
    text = block("targets", rows)
    assert line(text, "defaults, worst model").endswith("| 0.800‡ (eight_schools) | **short** |")
    assert "6.86‡ (8.00 on the 14 models where" in text
    assert line(text, "OpenCL").endswith("| no results |")


def test_every_loss_is_listed(block):
    rows = [
        timed("gp", "wins", 1.0, 2.0),
        timed("gp", "loses", 2.0, 1.0),
        contest("arK", "stanli", side(10), side(40)),
        contest("kidiq", "stanli", side(100, cold=4.0), side(10, cold=0.5)),
    ]
    text = block("losses", rows)
    assert "wins" not in text
    assert line(text, "loses").endswith("| 0.500 |")
    assert line(text, "arK").endswith("| ESS a second | 0.250 |")
    assert line(text, "kidiq").endswith("| time from a cold start | 0.125 |")


def test_merging_a_file_rewrites_the_page_and_its_plot(tmp_path):
    made, manual = tmp_path / "made.json", tmp_path / "page.md"
    rows = [contest("arK", "chees", side(10), side(40)), contest("kidiq", "numpyro", side(4000), side(1))]
    made.write_text(json.dumps({"format": 1, "device": "cuda", "rows": rows}))
    manual.write_text("Before.\n<!-- table leads-cuda -->\n<!-- end -->\nAfter.\n")
    main(["--merge", str(made), "--results", str(tmp_path / "results"), "--page", str(manual)])
    assert "(plots/lead-cuda.svg)" in manual.read_text(encoding="utf-8")
    assert {"arK", "0.250", "4,000"} <= set(
        ElementTree.parse(tmp_path / "plots" / "lead-cuda.svg").getroot().itertext()
    )
    for path, text in page.render(results.read_folder(tmp_path / "results"), manual).items():
        assert path.read_text(encoding="utf-8") == text
