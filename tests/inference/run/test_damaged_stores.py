"""A store gives what was saved, or says that it is damaged. Ctrl-C in the last moments of a run loses nothing."""

import contextlib
import io
import json
import os
import random
import shutil
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._inference.engines.fused import FusedEngine
from cobnut._inference.run import checkpoints, job
from cobnut._many import batch
from cobnut._results.fit import inputs_of
from cobnut._results.io import checksums
from cobnut._results.io.store import Store
from tests.results.builders import assert_same_draws, assert_same_fit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROWS = {"shop": list("aabbb"), "x": [0.0, 1, 0, 1, 2], "y": [1.0, 2, 0, -1, -2]}
OPTIONS = {"chains": 2, "warmup": 30, "draws": 12, "max_depth": 2, "seed": 1, "device": "cpu", "engine": "fused"}


def line(m, x, y):
    m.observe("y", D.Normal(m.param("a", D.Normal(0, 5)) + m.param("b", D.Normal(0, 5)) * x, 1), y)


def run(store, **changes):
    return cn.sample(line, ROWS, store=store, resume=bool(store), **OPTIONS | changes)


def run_many(store, **changes):
    return cn.sample_many(line, ROWS, by="shop", store=store, resume=bool(store), **OPTIONS | changes)


@contextlib.contextmanager
def stopped_at(iteration):
    """Ctrl-C, at the first checkpoint that every chain has come so far by."""

    def write(self, now, write=checkpoints.Checkpoints.write):
        write(self, True)
        if self._engine.chains.states["iteration"].min() >= iteration:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints.Checkpoints, "write", write)
        patch.setattr(FusedEngine, "advance", lambda self, steps, advance=FusedEngine.advance: advance(self, 7))
        yield


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    for name, seed in {"ended": 1, "other": 2}.items():
        run(folder / name, seed=seed)
        run_many(folder / f"many-{name}", seed=seed)
    for name, iteration in {"warming": 5, "halfway": 35}.items():
        with stopped_at(iteration):
            run(folder / name)
    return folder


@pytest.fixture
def copy(originals, tmp_path):
    def copied(name):
        source = Path(__file__).with_name(name) if name.startswith("store-version") else originals / name
        return Path(shutil.copytree(source, tmp_path / name))

    return copied


def files_of(store):
    return sorted(path for path in store.rglob("*") if path.is_file() and not path.name.startswith("."))


@contextlib.contextmanager
def changed(path, contents):
    """`None` removes the file."""
    before = path.read_bytes()
    path.unlink() if contents is None else path.write_bytes(contents)
    yield
    path.write_bytes(before)


def flipped(path, place, bit=0):
    contents = bytearray(path.read_bytes())
    contents[place] ^= 1 << bit
    return contents


def damaged(name=""):
    return pytest.raises(ValueError, match=f"is damaged.*{name}")


@pytest.mark.slow
def test_a_flipped_bit_in_any_file(copy):
    store, chance = copy("ended"), random.Random(1)
    saved, refused = cn.load(store), 0
    for path in files_of(store):
        size = path.stat().st_size
        for place in [size - 1, *chance.sample(range(size), 60 if path.suffix == ".json" else 4)]:
            with changed(path, flipped(path, place, chance.randrange(8))):
                try:
                    assert_same_fit(cn.load(store), saved)
                except ValueError as error:
                    assert "is damaged" in str(error)
                    refused += 1
    assert refused > 150


def test_a_file_that_is_lost_cut_or_from_another_run(copy, originals):
    store = copy("ended")
    for path in files_of(store):
        own = path.read_bytes()
        for contents in {None, own[:-1], (originals / "other" / path.name).read_bytes()} - {own}:
            with changed(path, contents), damaged():
                cn.load(store)


def test_files_that_have_changed_places(copy, originals):
    store = copy("ended")
    for one, other in [
        ("0.npy", "1.npy"),
        ("ending.json", "cobnut-store.json"),
        ("cobnut-model.nc", "checkpoint-0.npz"),
    ]:
        contents = (store / one).read_bytes(), (store / other).read_bytes()
        with changed(store / one, contents[1]), changed(store / other, contents[0]), damaged():
            cn.load(store)
    with changed(store / "cobnut-store.json", (originals / "many-ended/cobnut-store.json").read_bytes()), damaged():
        cn.load(store)


def test_a_checkpoint_that_is_older_than_the_ending(copy):
    store = copy("halfway")
    earlier = (store / "checkpoint-0.npz").read_bytes()
    run(store)
    with changed(store / "checkpoint-0.npz", earlier), damaged("of 12 draws"):
        cn.load(store)


def test_no_version_number_turns_the_check_off(copy):
    path = copy("ended") / "cobnut-store.json"
    description = json.loads(path.read_bytes())
    bare = {key: description[key] for key in description.keys() - {"checksum", "id", "template"}}
    for forged in (
        *(description | {"format_version": version} for version in (0, 1, 2, 3, 4, 5, 7)),
        bare | {"format_version": 1},
    ):
        with changed(path, json.dumps(forged).encode()), damaged():
            cn.load(path.parent)


def test_a_resume_does_not_build_on_damage(copy, originals):
    store = copy("halfway")
    array, checkpoint, description = (store / name for name in ("1.npy", "checkpoint-0.npz", "cobnut-store.json"))
    first_draw = np.load(array, mmap_mode="r").offset
    cases = [(array, flipped(array, first_draw)), (checkpoint, flipped(checkpoint, 2000))]
    for path in (array, checkpoint, description):
        cases += [(path, None), (path, (originals / "other" / path.name).read_bytes())]
    for path, contents in cases:
        with changed(path, contents):
            before = [each.read_bytes() for each in files_of(store)]
            with damaged():
                run(store)
            assert before == [each.read_bytes() for each in files_of(store)]
    # A kill leaves anything at all beyond the draws that the checkpoint counts.
    array.write_bytes(flipped(array, -1))
    assert_same_draws(run(store), run(None))


def test_damage_during_a_run_is_found_at_its_end(tmp_path, monkeypatch):
    def drive(*arguments, drive=job.drive):
        drive(*arguments)
        (tmp_path / "0.npy").write_bytes(flipped(tmp_path / "0.npy", -1))

    monkeypatch.setattr(job, "drive", drive)
    with damaged("0.npy"):
        run(tmp_path)


def test_a_lost_ending_is_written_again(copy):
    store = copy("ended")
    (store / "ending.json").unlink()
    assert_same_draws(run(store), run(None))
    assert cn.load(store).complete


@pytest.mark.parametrize("name", ["warming", "halfway", "ended", "store-version-1", "store-version-1-ended"])
def test_a_lost_checkpoint(name, copy):
    store = copy(name)
    (store / "checkpoint-0.npz").unlink()
    for attempt in (cn.load, run):
        with damaged("checkpoint-0.npz: it is missing"):
            attempt(store)


@pytest.mark.slow
@pytest.mark.parametrize("step", ["_write_json", "make_room", "write_checkpoint"])
@pytest.mark.parametrize("is_many", [False, True])
def test_a_run_that_died_before_its_first_checkpoint(step, is_many, tmp_path, monkeypatch):
    method = getattr(Store, step)

    def die(self, *arguments):
        if (self.folder / "cobnut-model.nc").exists():
            raise SystemExit
        method(*arguments)  # The description of many fits, which comes before any launch's.

    call = (lambda store: run_many(store)["b"]) if is_many else run
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Store, step, die)
        call(tmp_path)
    assert_same_draws(call(tmp_path), call(None))


def test_version_1_before_its_first_checkpoint(copy):
    store = copy("store-version-1-ended")
    for path in files_of(store):
        if path.suffix == ".npy":
            np.save(path, np.zeros_like(np.load(path)))
        elif not path.name.startswith("cobnut-"):
            path.unlink()
    assert cn.load(store)["b"].shape == (2, 0)
    unbroken = run(None)
    del unbroken.stats["n_refinements"]  # The store has no file for it.
    assert_same_draws(run(store), unbroken)
    # What this version has written into it has checksums.
    with changed(store / "0.npy", flipped(store / "0.npy", -1)), damaged("0.npy"):
        cn.load(store)


@pytest.mark.parametrize("name", ["store-version-1-ended", "store-version-2"])
def test_every_version_that_has_ended(name, copy):
    store = copy(name)
    fit = cn.load(store)
    assert fit.complete and torch.equal(fit["b"], torch.from_numpy(np.load(store / "1.npy")))
    assert_same_fit(run(store), fit)
    assert cn.predict(line, fit, {"x": [3.0]}, seed=1)["y"].shape == (2, 12, 1)


def test_a_store_knows_its_first_draws_as_a_fit_does(copy):
    assert inputs_of(cn.load(copy("ended"))) == inputs_of(run(None))


def test_version_2_resumes(copy):
    store = copy("store-version-2-halfway")
    partial, fit = cn.load(store)["b"], run(store)
    assert 0 < partial.shape[1] < 12 and fit.complete and torch.equal(fit["b"][:, : partial.shape[1]], partial)


@pytest.mark.slow
def test_a_store_of_many_fits(copy, originals):
    store = copy("many-ended")
    names = ["cobnut-store.json", *(f"launch-0/{name}" for name in ("cobnut-store.json", "0.npy", "checkpoint-0.npz"))]
    for name in names:
        for contents in (None, flipped(store / name, -5), (originals / "many-other" / name).read_bytes()):
            with changed(store / name, contents), damaged():
                run_many(store, seed=None)
    shutil.copytree(originals / "many-other/launch-0", store / "launch-0", dirs_exist_ok=True)
    with damaged("another run"):
        run_many(store)
    shutil.rmtree(store / "launch-0")
    assert_same_draws(run_many(store)["a"], run_many(None)["a"])


def huge_array():
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (2, 10**9)})
    return file.getvalue() + bytes(64)


@pytest.mark.parametrize("name", ["halfway", "store-version-1"])
def test_small_files_that_ask_for_much(name, copy):
    store = copy(name)
    with changed(store / "0.npy", huge_array()), damaged("0.npy: it declares an array of 16,000,000,000 bytes"):
        cn.load(store)
    with changed(store / "cobnut-store.json", b"[" * 10**5), damaged("nested 100,000 deep, and the limit is 100"):
        cn.load(store)
    for member, compression in [(huge_array(), zipfile.ZIP_STORED), (bytes(10**6), zipfile.ZIP_DEFLATED)]:
        with open(store / "checkpoint-0.npz", "w+b") as file:
            with zipfile.ZipFile(file, "w", compression) as archive:
                archive.writestr("facts.npy", member)
            checksums.seal(file)
        with damaged("checkpoint-0.npz: it declares"):
            cn.load(store)


@pytest.fixture
def ctrl_c_in(monkeypatch):
    def arrange(owner, name):
        def interrupted(*arguments, **options):
            monkeypatch.undo()
            os.kill(os.getpid(), signal.SIGINT)
            return getattr(owner, name)(*arguments, **options)

        monkeypatch.setattr(owner, name, interrupted)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
    yield arrange
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "is_stored"),
    [
        (job, "find_problems", False),
        (job, "find_problems", True),
        (FusedEngine, "results", False),
        (job, "attach_data", False),
        (Store, "load", True),
        (Store, "verify", True),
    ],
)
def test_ctrl_c_after_the_last_draw(owner, name, is_stored, ctrl_c_in, tmp_path):
    whole = run(None)
    ctrl_c_in(owner, name)
    fit = run(tmp_path if is_stored else None)
    assert_same_draws(fit, whole)
    assert not fit.complete and "checks for convergence were interrupted" in fit.warnings[-1]
    if is_stored:
        assert run(tmp_path).warnings == whole.warnings


@pytest.mark.slow
def test_ctrl_c_in_the_checks_of_many_fits(ctrl_c_in):
    whole = run_many(None)
    ctrl_c_in(batch, "measure")
    fits = run_many(None)
    assert fits.problems["a"] == "checks interrupted" and fits["a"].warnings == whole["a"].warnings
    assert_same_draws(fits["a"], whole["a"])
    assert fits.summary()["mean"].equals(whole.summary()["mean"])
