"""Slow steps are announced, and Ctrl-C does not wait for them."""

import _thread
import signal
import subprocess
import sys
import threading
import warnings

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._density.speeds import Speed
from cobnut._inference.engines import watch
from cobnut._inference.engines.batched import BatchedEngine
from cobnut._inference.engines.fused import FusedEngine
from cobnut._inference.run import choices

OPTIONS = {"warmup": 50, "draws": 10**5, "device": "cpu", "seed": 1}


def normal(m):
    m.param("x", D.Normal(0, 1))


@pytest.fixture
def stuck(monkeypatch):
    """From an iteration on, a step presses Ctrl-C and lasts until the returned event is set."""
    freed = threading.Event()

    def arrange(iteration):
        def advance(self, steps, sound=FusedEngine.advance):
            if self.chains.states["iteration"].min() >= iteration:
                _thread.interrupt_main()
                freed.wait(60)
            sound(self, min(steps, 50))

        monkeypatch.setattr(FusedEngine, "advance", advance)
        return freed

    monkeypatch.setattr(watch, "_GRACE", 0.01)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
    yield arrange
    freed.set()
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_abandons_a_slow_step_of_warm_up(stuck):
    stuck(5)
    with pytest.raises(KeyboardInterrupt, match="still under way"):
        cn.sample(normal, **OPTIONS)


@pytest.mark.parametrize("is_pressed_again", [False, True])
def test_with_draws_to_lose_ctrl_c_says_that_it_waits(stuck, monkeypatch, is_pressed_again):
    freed = stuck(70)
    monkeypatch.setattr(watch, "warn_here", lambda _: _thread.interrupt_main() if is_pressed_again else freed.set())
    if is_pressed_again:
        with pytest.raises(KeyboardInterrupt, match="still under way"):
            cn.sample(normal, **OPTIONS)
    else:
        with warnings.catch_warnings(action="ignore"):
            fit = cn.sample(normal, **OPTIONS)
        assert not fit.complete and 20 <= fit["x"].shape[1] < 200


@pytest.mark.parametrize("kind", [FusedEngine, BatchedEngine])
def test_ctrl_c_cuts_a_chunk_of_steps_short(stuck, monkeypatch, kind):
    def endless(self, steps, sound=kind.advance):
        if self.common_count():
            steps = 10**12
            _thread.interrupt_main()
        sound(self, steps)

    monkeypatch.setattr(kind, "advance", endless)
    monkeypatch.setattr(watch, "_GRACE", 60)
    with warnings.catch_warnings(action="ignore"):
        fit = cn.sample(normal, **OPTIONS | {"draws": 10**8, "thin": 100}, engine=kind.name)
    assert not fit.complete


def test_a_step_that_turns_out_slow_is_announced_while_it_runs(monkeypatch):
    told, said = threading.Event(), []
    monkeypatch.setattr(watch, "SLOW_STEP", 0.01)
    monkeypatch.setattr(watch, "warn_here", lambda message: (said.append(message), told.set()))
    monkeypatch.setattr(FusedEngine, "wait", lambda self: told.wait(60))
    assert cn.sample(normal, device="cpu", seed=1).complete
    assert len(said) == 1 and "of all 4 chains is taking over" in said[0]


def test_a_step_that_should_be_slow_is_announced_before_compiling(monkeypatch):
    monkeypatch.setattr(choices, "predict", lambda *_: Speed(216, 0))
    monkeypatch.setattr(choices, "_ENGINES", {})
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=r"about 216 s.* 2,400\.0 hours"):
        cn.sample(normal, device="cpu")


def test_the_callers_inference_mode_reaches_the_steps():
    with torch.inference_mode():
        assert cn.sample(normal, device="cpu", seed=1).complete


# A step of this many chains takes minutes, in one call of the kernel on each of two threads.
SLOW = """
import os, signal, threading, torch, cobnut as cn
from cobnut._inference.engines.fused import FusedEngine

def model(m):
    x = m.param("x", cn.distributions.Normal(0, 1))
    m.add(cn.scan(lambda a, e: ((a + x * e).sin(), None), x, torch.ones(10**6))[0])

def advance(self, steps, sound=FusedEngine.advance):
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    timer.start(), sound(self, steps), timer.cancel()

FusedEngine.advance, FusedEngine.halt = advance, lambda self: setattr(self, "is_halted", True)
cn._inference.engines.watch._GRACE = 0.1
signal.signal(signal.SIGINT, signal.default_int_handler), torch.set_num_threads(2)
cn.sample(model, chains=10**4, warmup=1, draws=1, device="cpu", engine="fused")
"""


@pytest.mark.slow
def test_a_process_ends_although_its_kernel_runs_on():
    ended = subprocess.run([sys.executable, "-c", SLOW], capture_output=True, text=True, timeout=60)
    assert "still under way" in ended.stderr and ended.returncode in (1, -signal.SIGINT)
