"""The search space of a sweep, parsed from overrides in Hydra's sweep syntax."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from math import prod
from typing import Any, Self

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.errors import HydraException

from graphsage_dist.config import Config
from graphsage_dist.config.compose import Settings, compose_settings
from graphsage_dist.errors import InputError

SWEEPABLE_SECTIONS = ("seed", "features", "model", "train", "experiment")
DEFAULT_SEARCH_TRIALS = 20
MAX_TRIALS = 10_000
MAX_RANDOM_TRIALS = 10  # before Optuna's sampler starts to use the scores

type Axis = list[str] | IntervalSweep  # the values that one swept key can take
type TrialParameters = dict[str, str]  # a trial's value for each swept key, as it would be typed


@dataclass(frozen=True)
class Space:
    """A sweep's trials: the full grid of its axes, or a search that Optuna guides."""

    fixed_overrides: list[str]
    axes: dict[str, Axis]
    config_dir: str | None
    settings: Settings  # composed from the fixed overrides alone

    @classmethod
    def of(cls, overrides: Sequence[str], config_dir: str | None = None) -> Self:
        """Parse `overrides`. A key among them replaces that key's range in a preset's `search.space`."""
        fixed_overrides = []
        axes = {}
        for override in dict.fromkeys(overrides):
            axis = _parse_axis(override)
            if axis is None:
                fixed_overrides.append(override)
            else:
                axes[_get_key(override)] = axis

        overridden_keys = {_get_key(override) for override in overrides}
        for key, values in compose_settings(fixed_overrides, config_dir).search.space.items():
            axis = _parse_axis(f"{key}={values}")
            if axis is None:
                raise InputError(
                    f"search.space: {key} must be a setting of {', '.join(SWEEPABLE_SECTIONS)}, with a range."
                )
            if key not in overridden_keys:
                axes[key] = axis
        if not axes:
            raise InputError("-m needs a setting with several values, such as train.lr=1e-3,3e-3, or search=default.")

        space = cls(fixed_overrides, axes, config_dir, compose_settings(fixed_overrides, config_dir, swept=list(axes)))
        if space.trial_count > MAX_TRIALS:
            raise InputError(
                f"The sweep has {space.trial_count:,} trials, and the limit is {MAX_TRIALS:,}. Set search.trials."
            )
        return space

    @property
    def discrete_axes(self) -> dict[str, list[str]]:
        return {key: axis for key, axis in self.axes.items() if isinstance(axis, list)}

    @property
    def is_search(self) -> bool:
        """Whether Optuna chooses the trials, because `search.trials` is set or an axis is an interval."""
        return bool(self.settings.search.trials) or self.discrete_axes != self.axes

    @property
    def trial_count(self) -> int:
        if self.is_search:
            return self.settings.search.trials or DEFAULT_SEARCH_TRIALS
        return prod(len(values) for values in self.discrete_axes.values())

    def compose_trial_config(self, parameters: TrialParameters) -> Config:
        """Return the config of the fixed overrides together with one trial's `parameters`."""
        return compose_settings([*self.fixed_overrides, *format_overrides(parameters)], self.config_dir).config

    def iter_rounds(self, concurrency: int) -> Generator[list[TrialParameters], list[float | None], None]:
        """Yield rounds of trials that may run in parallel. The caller sends back their scores, None for a failure.

        A grid is one round. A search has rounds of `concurrency` trials, and is deterministic given the scores.
        """
        if not self.is_search:
            axes = self.discrete_axes
            yield [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
            return
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        random_trial_count = min(self.trial_count // 3, MAX_RANDOM_TRIALS)
        sampler = optuna.samplers.TPESampler(seed=self.settings.config.seed, n_startup_trials=random_trial_count)
        optuna_study = optuna.create_study(direction="maximize", sampler=sampler)
        for finished_count in range(0, self.trial_count, concurrency):
            trials = [optuna_study.ask() for _ in range(min(concurrency, self.trial_count - finished_count))]
            scores = yield [self._suggest_parameters(trial) for trial in trials]
            for trial, score in zip(trials, scores, strict=True):
                optuna_study.tell(trial, score or 0.0)  # otherwise Optuna would retry a failed trial's region

    def _suggest_parameters(self, optuna_trial: Any) -> TrialParameters:
        return {key: _suggest_value(optuna_trial, key, axis) for key, axis in self.axes.items()}


def format_overrides(parameters: TrialParameters) -> list[str]:
    """Return each of a trial's `parameters` as KEY=VALUE."""
    return [f"{key}={value}" for key, value in parameters.items()]


def _suggest_value(optuna_trial: Any, key: str, axis: Axis) -> str:
    if isinstance(axis, list):
        return optuna_trial.suggest_categorical(key, axis)
    is_logarithmic = "log" in axis.tags
    if isinstance(axis.start, int):
        return str(optuna_trial.suggest_int(key, axis.start, axis.end, log=is_logarithmic))
    return f"{optuna_trial.suggest_float(key, axis.start, axis.end, log=is_logarithmic):.3g}"


def _get_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def _parse_axis(override: str) -> Axis | None:
    """Return the values that `override` sweeps, or None if it has a single value.

    Outside SWEEPABLE_SECTIONS a comma is ordinary text, as in a file name.
    """
    section_name = _get_key(override).partition(".")[0]
    if section_name not in SWEEPABLE_SECTIONS or "=" not in override:
        return None
    try:
        parsed: Override = OverridesParser.create().parse_overrides([override])[0]
    except HydraException:
        raise InputError(f"Cannot parse {override}. Sweeps look like A,B or range(1,4) or interval(0.1,0.5).") from None
    if not parsed.is_sweep_override():
        return None
    value = parsed.value()
    if isinstance(value, IntervalSweep):
        start, end = value.start or 0, value.end or 0
        if start <= end and (start > 0 or "log" not in value.tags):
            return value
    elif values := list(dict.fromkeys(islice(parsed.sweep_string_iterator(), MAX_TRIALS + 1))):
        return values
    raise InputError(f"{override} is an empty range. It must rise, and with tag(log, …) start above 0.")
