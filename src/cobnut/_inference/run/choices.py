"""Settles each "auto" of `cn.sample` by the predicted time of the run, and says why."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cobnut._compiler.lowering.lower import CannotFuse
from cobnut._density.engines import candidates, check_precision
from cobnut._density.speeds import Speed, predict
from cobnut._density.traced import TracedModel
from cobnut._inference.engines.batched import BatchedEngine
from cobnut._inference.engines.engine import Engine
from cobnut._inference.engines.fused import FusedEngine
from cobnut._inference.engines.settings import Settings
from cobnut._inference.engines.watch import SLOW_STEP, TYPICAL_STEPS, warn_of_slow_step
from cobnut._inference.nuts.sampler import Nuts
from cobnut._inference.nuts.settings import NutsSettings
from cobnut._inference.warmup.metric_choice import MetricPlan, plan_metric
from cobnut._inference.warmup.pooled import unpooled, warm_up_of
from cobnut._runtime import Device, open_target, parse_device

# What a GPU's extra launches and copies cost. It also leaves a run on the CPU if the two are equally quick.
_GPU_START_SECONDS = 0.1
_ENGINES: dict[str, Any] = {"fused": FusedEngine, "batched": BatchedEngine}


class _Option(NamedTuple):
    device: Device
    engine: str
    speed: Speed

    def __str__(self) -> str:
        return f"{self.speed.step * 1e6:,.1f} µs {self.engine} on {self.device.type}"


@dataclass
class Choices:
    """A checkpoint holds these, by name."""

    device: str
    engine: str
    device_reason: str
    engine_reason: str
    plan: MetricPlan

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Choices":
        own = {field.name: saved[field.name] for field in fields(cls)}
        return replace(cls(**own), plan=MetricPlan(**saved["plan"]))

    def facts(self, engine: Engine, more_reasons: dict[str, str]) -> dict[str, Any]:
        """What was chosen and why, under the names that `Fit` gives them."""
        reasons = self._reasons(engine) | more_reasons
        return {"engine": self.engine, "device": self.device, "metric": self._metric(engine), "choices": reasons}

    def _metric(self, engine: Engine) -> str:
        """The form of the metric that warm-up ended with."""
        return self.plan.form if warm_up_of(engine).pool.rank or not self.plan.is_free else "diagonal"

    def _reasons(self, engine: Engine) -> dict[str, str]:
        team = f"{engine.lanes} lanes a chain, as many as its loops and the device have room for."
        return {
            "device": f"{self.device}, {self.device_reason}",
            "engine": " ".join([f"{engine.name}, {self.engine_reason}", *engine.notes]),
            "team": "One thread a chain, with SIMD." if self.device == "cpu" else team,
            "metric": self._metric_reason(engine),
        }

    def _metric_reason(self, engine: Engine) -> str:
        pool, name = warm_up_of(engine).pool, self._metric(engine)
        if not self.plan.is_free:
            reason = "as asked." if name != "diagonal" else "the only one that was open."
        elif pool.gain is None:
            reason = "since warm-up was too short, or the run too quick, to repay an estimate of the correlations."
        elif pool.rank:
            reason = f"which warm-up predicted to be {pool.gain:,.1f} times as quick as a diagonal one."
        else:
            reason = f"since warm-up predicted too little gain from {self.plan.form}."
        alone = unpooled(engine.chains) if pool.broadcast.sync_point else []
        listed = ", ".join(map(str, alone[:8])) + (", ..." if alone[8:] else "")
        if alone:
            reason += f" These chains had other scales than the rest, and kept diagonal metrics of their own: {listed}."
        return f"{name} of rank {pool.rank}, {reason}" if name == "low_rank" else f"{name}, {reason}"


def _quickest_first(traced: TracedModel, settings: Settings, device: Device | None, engine: str) -> list[_Option]:
    gpu = [torch.device("cuda", torch.cuda.current_device())] if not device and torch.cuda.is_available() else []
    options = [
        _Option(each, kind, predict(traced.work_for(kind), traced.dim, settings.chains, each, kind))
        for each in ([device] if device else [torch.device("cpu"), *gpu])
        for kind in candidates(traced, engine, each)
    ]
    steps = TYPICAL_STEPS * settings.iterations
    return sorted(options, key=lambda each: steps * each.speed.step + _GPU_START_SECONDS * (each.device.type != "cpu"))


def quickest_device(traced: TracedModel, settings: Settings, engine: str) -> Device:
    return _quickest_first(traced, settings, None, engine)[0].device


def start_engine(
    traced: TracedModel,
    settings: Settings,
    nuts: NutsSettings,
    names: Sequence[str],
    starts: Tensor | None,
    device: Device | None,
    engine: str,
    metric: str,
) -> tuple[Engine, Choices]:
    options = _quickest_first(traced, settings, device, engine)
    if options[0].speed.step > SLOW_STEP:
        warn_of_slow_step("should take about {}", options[0].speed.step, settings)
    obstacle = traced.obstacle and f"the operation {traced.obstacle!r}"
    while True:
        best = options[0]
        target, plan = open_target(best.device), plan_metric(metric, traced.dim, *best.speed)
        check_precision(target, traced.dtype)
        try:
            started = _ENGINES[best.engine](traced, target, settings, Nuts(traced, nuts, plan), names, starts)
            break
        except CannotFuse as error:
            options, obstacle = [each for each in options if each.engine == "batched"], error.subject
            if best.engine == "batched" or not options:
                raise
    alone = "the only device that torch sees." if not device else "as asked."
    if engine != "auto":
        why = "as asked."
    else:
        why = f"since {obstacle} does not fuse." if obstacle else "the only one on OpenCL."
    other_device = next((each for each in options if each.device != best.device), None)
    other_engine = next((each for each in options if each.device == best.device and each is not best), None)
    reasons = _against(best, other_device) or alone, _against(best, other_engine) or why
    return started, Choices(target.name, best.engine, *reasons, plan)


def restart_engine(
    traced: TracedModel,
    settings: Settings,
    nuts: NutsSettings,
    names: Sequence[str],
    starts: Tensor | None,
    device: Device | None,
    engine: str,
    choices: Choices,
) -> tuple[Engine, Choices]:
    """For choices that have been made. The device may be another of the same kind."""
    kind = choices.device.partition(":")[0]
    if (device and device.type != kind) or engine not in ("auto", choices.engine):
        raise ValueError(
            f"The stored run has engine={choices.engine!r} and device={kind!r}, and can only go on with those. "
            'Give them, or "auto".'
        )
    chosen = device or parse_device(kind)
    assert chosen is not None
    target = open_target(chosen)
    choices.device = target.name
    sampler = Nuts(traced, nuts, choices.plan)
    return _ENGINES[choices.engine](traced, target, settings, sampler, names, starts), choices


def for_rows(whole: TracedModel, settings: Settings, device: Device | None, engine: str, metric: str) -> Choices:
    """Made from the whole model, so that every rank chooses alike."""
    if engine == "fused" or (device and device.type == "opencl"):
        raise ValueError('split="rows" needs the batched engine, on the CPU or CUDA. Leave out engine= and device=.')
    chosen = device or parse_device("cuda" if torch.cuda.is_available() else "cpu")
    assert chosen is not None
    plan = plan_metric(
        metric, whole.dim, *predict(whole.work_for("batched"), whole.dim, settings.chains, chosen, "batched")
    )
    reasons = "as asked." if device else "the rank's own.", "the one that can divide rows."
    return Choices(str(chosen), "batched", *reasons, plan)


def _against(best: _Option, other: _Option | None) -> str | None:
    return other and f"since a step of all chains should take {best}, against {other}."
