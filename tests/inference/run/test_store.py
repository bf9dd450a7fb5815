import builtins
import errno
import gc
import json
import os
import random
import shutil
import threading
import time
import tracemalloc
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._inference.engines import draw_buffer, engine
from cobnut._inference.run import checkpoints
from cobnut._inference.run.resuming import as_first_begun
from cobnut._results.io import mapped
from tests.results.builders import assert_same_draws, assert_same_fit
from tests.stored_runs import DATA, always_writing, in_new_process, peak_memory, shops

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHORT = {"chains": 3, "warmup": 120, "draws": 90, "seed": 1}
ON_CPU = SHORT | {"device": "cpu"}


@pytest.fixture
def store(tmp_path):
    return tmp_path / "runs" / "store"


def stop_after(monkeypatch, count):
    """Ctrl-C, after that many more checkpoints of a few steps each."""
    left = [count]

    def write(self, now, write=checkpoints.Checkpoints.write):
        write(self, True)
        left[0] -= 1
        if not left[0]:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints.Checkpoints, "write", write)
    for kind in engine.Engine.__subclasses__():
        monkeypatch.setattr(kind, "advance", lambda self, steps, advance=kind.advance: advance(self, min(steps, 53)))
    return left


def assert_start_of(partial, whole):
    for name in whole:
        assert torch.equal(partial[name], whole[name][:, : partial[name].shape[1]].cpu())


@pytest.mark.slow_except("fused-cpu-options0")
@pytest.mark.parametrize("options", [{"metric": "dense"}, {"thin": 4, "keep": "best", "chains": 1}])
def test_a_run_that_is_stopped_again_and_again_has_the_same_bits(options, runner, store, monkeypatch):
    options = SHORT | runner | options
    whole, lengths = cn.sample(shops, DATA, **options), []
    monkeypatch.setattr(draw_buffer, "_WINDOW_BYTES", 1000 * options["chains"])
    left = stop_after(monkeypatch, 1)
    while not (fit := cn.sample(shops, DATA, store=store, resume=True, **options)).complete:
        assert_start_of(cn.load(store), whole)
        lengths.append(fit["best"].shape[1])
        left[0] = 5 + len(lengths) // 2
    assert lengths.count(0) > 1 and max(lengths) > 0
    assert_same_draws(fit, whole)
    assert (fit.warnings, fit.choices, fit.metric) == (whole.warnings, whole.choices, whole.metric)
    assert_same_fit(cn.load(store), fit)
    assert_same_fit(cn.sample(shops, DATA, store=store, resume=True, **options), fit)


@pytest.mark.slow
def test_twenty_kills_at_random_moments(store):
    options = {"warmup": 3000, "draws": 6000, "seed": 1, "device": "cpu", "engine": "fused"}
    whole, moments, held = cn.sample(shops, DATA, **options), random.Random(1), [0]
    for iteration in sorted(moments.randrange(8000) for _ in range(20)):
        process, pipe = in_new_process(always_writing, options | {"store": store, "resume": True})
        while pipe.recv() < iteration:
            pass
        time.sleep(moments.uniform(0, 0.004))
        process.kill()
        process.join()
        partial = cn.load(store)
        assert_start_of(partial, whole)
        assert process.exitcode == -9 and not partial.complete and partial["best"].shape[1] >= held[-1]
        held.append(partial["best"].shape[1])
    assert held.count(0) > 2 and held[-1] > 3000
    assert_same_draws(cn.sample(shops, DATA, store=store, resume=True, **options), whole)
    assert not list(store.glob("*.tmp"))


class FillingFile:
    """Takes only part of what it is given, once the room is used up."""

    def __init__(self, file, room):
        vars(self).update(file=file, room=room)

    def write(self, data):
        data = bytes(data)
        self.file.write(data[: max(0, self.room[0])])
        self.room[0] -= len(data)
        if self.room[0] < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return len(data)

    def __getattr__(self, name):
        return getattr(self.file, name)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.file.close()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_full_disk_at_any_write(store, monkeypatch):
    whole, room, failures = cn.sample(shops, DATA, **ON_CPU), [0], 0

    def filling(path, mode="r", *more, open=open, **options):
        file = open(path, mode, *more, **options)
        return FillingFile(file, room) if mode in ("x+b", "r+b") and str(store) in str(path) else file

    stop_after(monkeypatch, -1)
    monkeypatch.setattr(builtins, "open", filling)
    while True:
        room[0] = 9973 * failures
        try:
            fit = cn.sample(shops, DATA, store=store, resume=True, **ON_CPU)
            break
        except OSError as error:
            assert error.errno == errno.ENOSPC and "resume=True" in str(error)
            failures += 1
    assert failures > 10
    assert_same_draws(fit, whole)


def variant(prior=3, lowest=-99, highest=99):
    def model(m, shop, x, y):
        shops(m, shop, x, y)
        m.add(D.Normal(0, prior).log_prob(m.param("extra").clamp(min=lowest).minimum(y.max() * highest)))

    return model


@pytest.mark.slow
def test_it_refuses_any_change_and_leaves_the_store_alone(store, monkeypatch):
    stop_after(monkeypatch, 3)
    cn.sample(variant(), DATA, store=store, **ON_CPU)
    before = {path: path.read_bytes() for path in store.iterdir()}
    changes = [
        ("the model has changed", {"model": variant(prior=3.000001)}),
        ("the model has changed", {"model": variant(lowest=-98)}),
        ("the model has changed", {"model": variant(highest=98)}),
        ("data have changed, in 'y'", {"data": DATA | {"y": np.nextafter(DATA["y"], 9)}}),
        ("data have changed, in 'shop'", {"data": DATA | {"shop": np.char.upper(DATA["shop"])}}),
        ("draws is now 91, and was 90", {"draws": 91}),
        ("seed is now 2", {"seed": 2}),
        ("init is now", {"init": {"slope": 0}}),
        ("has engine='fused'", {"engine": "batched"}),
    ]
    for message, change in changes:
        with pytest.raises(ValueError, match=message):
            cn.sample(**{"model": variant(), "data": DATA, "store": store, "resume": True} | ON_CPU | change)
    with pytest.raises(FileExistsError, match="already holds a run"):
        cn.sample(variant(), DATA, store=store, **ON_CPU)
    assert before == {path: path.read_bytes() for path in store.iterdir()}


@pytest.mark.slow
def test_resuming_takes_the_stored_seed_and_choices(store, monkeypatch):
    stop_after(monkeypatch, 3)
    seed = cn.sample(shops, DATA, store=store, device="cpu", engine="batched", warmup=30, draws=10).seed
    fit = cn.sample(shops, DATA, store=store, resume=True, warmup=30, draws=10)
    assert_same_draws(fit, cn.sample(shops, DATA, seed=seed, device="cpu", engine="batched", warmup=30, draws=10))


@pytest.mark.slow
def test_a_store_of_version_1_opens_and_goes_on(store):
    shutil.copytree(Path(__file__).with_name("store-version-1"), store)
    partial, options = cn.load(store), {"chains": 2, "warmup": 100, "draws": 400, "max_depth": 5, "thin": 10}
    assert partial["level"].shape == (2, 3, 6) and partial.coords == {"shop": list("abcdef")} and not partial.complete
    with pytest.raises(ValueError, match="the model has changed"):
        cn.sample(lambda m, shop, x, y: shops(m, shop, x * 1.001, y), DATA, store=store, resume=True, **options)
    with pytest.warns(UserWarning, match="another version"):
        fit = cn.sample(shops, DATA, store=store, resume=True, **options)
    assert_start_of(partial, fit)
    assert fit.complete and fit["sigma"].mean().item() == pytest.approx(DATA["y"].std(), abs=0.03)


def test_a_store_of_version_1_goes_on_with_its_data_as_they_were_read_then(store):
    table = pd.DataFrame({"month": ["Jan", "Feb", "Mar"], "shop": ["a", "b", "Total"], "y": [1, 2, 3]})
    options = SimpleNamespace(store=store, resume=True)
    assert as_first_begun(table, options) is table
    shutil.copytree(Path(__file__).with_name("store-version-1"), store)
    assert as_first_begun(table, options).coords["month"] == ["Feb", "Jan", "Mar"]


@pytest.mark.slow
def test_bad_folders(store, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"holds other files, such as 'notes\.txt'"):
        cn.sample(shops, DATA, store=tmp_path)
    with pytest.raises(NotADirectoryError, match="is a file"):
        cn.sample(shops, DATA, store=tmp_path / "notes.txt")
    with pytest.raises(ValueError, match="resume=True needs store="):
        cn.sample(shops, DATA, resume=True)
    with pytest.raises(ValueError, match="no run has been stored"):
        cn.load(tmp_path)
    process, pipe = in_new_process(always_writing, {"store": store, "draws": 10**6, "device": "cpu"})
    try:
        pipe.recv()
        with pytest.raises(BlockingIOError, match="being written by another run"):
            cn.sample(shops, DATA, store=store, resume=True)
        assert not cn.load(store).complete
    finally:
        process.kill()


@pytest.mark.slow_except("checkpoint-0.npz")
@pytest.mark.parametrize("name", ["checkpoint-0.npz", "1.npy", "cobnut-store.json", "cobnut-model.nc"])
def test_a_truncated_file_is_named_as_damage(name, store):
    cn.sample(shops, DATA, store=store, **ON_CPU)
    os.truncate(store / name, (store / name).stat().st_size // 2)
    with pytest.raises(ValueError, match="damaged"):
        cn.load(store)


def test_a_newer_store(store):
    cn.sample(shops, DATA, store=store, **ON_CPU)
    (store / "cobnut-store.json").write_text(json.dumps({"format_version": 7}))
    with pytest.raises(ValueError, match=r"version 7.*Upgrade cobnut"):
        cn.load(store)


@pytest.mark.slow
def test_mapped_draws_are_diagnosed_as_those_in_memory(device, store, monkeypatch):
    def model(m):
        m.param("x", D.Normal(0, 1), shape=(7, 3))
        m.param("slow", D.Cauchy(0, 1), shape=2)

    for name, size in {"_SMALLEST_MAPPED": 0, "_SLAB_VALUES": 1500, "_BLOCK_BYTES": 5000}.items():
        monkeypatch.setattr(mapped, name, size)
    whole, stored = (cn.sample(model, store=place, device=device, **SHORT) for place in (None, store))
    assert stored.warnings == whole.warnings != []
    stored["x"].zero_()
    assert_same_draws(cn.load(store), whole)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_draws(tmp_path):
    def peak(**options):
        return in_new_process(peak_memory, options)[1].recv()

    (few, _), (many, size) = (peak(draws=draws, store=tmp_path / str(draws)) for draws in (10**4, 3 * 10**5))
    assert size > 180 and many < few + 25
    assert peak(draws=3 * 10**5, thin=100)[0] < few + 25
    few, many = (peak(draws=draws, store=tmp_path / f"many-{draws}", by="shop")[0] for draws in (10**4, 10**5))
    assert many < few + 25

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20

    before, fit = resident(), cn.load(tmp_path / "300000")
    assert resident() < before + 25 and fit["x"].sum().isfinite() and resident() > before + 150


@pytest.mark.slow
def test_a_thousand_fits_do_not_leak(device, tmp_path):
    def model(m, y):
        m.observe("y", D.Normal(m.param("mu"), 1), y)

    def run(numbers):
        for number in numbers:
            store = None if number % 50 else tmp_path / str(number)
            cn.sample(model, {"y": [number + 0.3]}, chains=1, warmup=0, draws=1, seed=1, device=device, store=store)
        gc.collect()
        on_gpu = torch.cuda.memory_allocated() if device == "cuda" else 0
        threads = sum(not each.daemon for each in threading.enumerate())  # Ours never are; torch's come and go.
        return len(gc.get_objects()), len(os.listdir("/proc/self/fd")), threads, on_gpu

    with warnings.catch_warnings(action="ignore"):
        objects, *before = run(range(100))
        more_objects, *after = run(range(100, 900))
        tracemalloc.start()
        run(range(900, 1000))
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert after == before and more_objects < objects + 400 and grown < 200_000


@pytest.mark.slow
def test_a_run_in_which_a_chain_found_no_start_stores_no_draws(tmp_path):
    def model(m):
        m.add(m.param("x", D.Normal(1, 0.1)).sqrt())

    with pytest.raises(ValueError, match="Chain 1 found no starting point"):
        cn.sample(model, chains=2, warmup=0, init={"x": [1.0, -1.0]}, seed=1, device="cpu", store=tmp_path / "run")
    assert cn.load(tmp_path / "run")["x"].numel() == 0
