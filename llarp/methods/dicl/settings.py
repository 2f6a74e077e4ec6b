"""The settings of `llarp dicl`. The defaults are the preset `v1`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from llarp.config.schema import MOST_SIZE, setting
from llarp.methods.settings import MethodSettings, over_preset
from llarp.models.settings import SMALL_MODEL

PARTS = "forecast", "value", "sac"
ACTOR_RATE = 3e-4
CRITIC_RATE = 1e-3


@dataclass(kw_only=True)
class DataSettings:
    env: str = setting("HalfCheetah-v5", "a Gymnasium id whose observations and actions are vectors")
    file: str | None = setting(None, "an .npz file of your own states, actions and rewards, in its place")
    policy_steps: int = setting(
        0, "of SAC, to train the policy that plays; 0 for a fixed gait", least=0, most=10_000_000
    )
    trajectories: int = setting(4, "to forecast", least=1, most=10_000)
    context: int = setting(150, "steps that a forecaster is shown", least=10, most=100_000)
    horizon: int = setting(20, "steps of states that it forecasts", least=1, most=10_000)
    rest: int = setting(
        150, "steps of reward that it forecasts, to evaluate the policy", least=1, most=100_000
    )
    paths: int = setting(0, "also forecast each return along so many sampled paths", least=0, most=100)


@dataclass(kw_only=True)
class SacSettings:
    env: str = setting("Pendulum-v1", "a Gymnasium id whose observations and actions are vectors")
    model: str | None = setting(None, "the model that forecasts for SAC, if it is another")
    seeds: int = setting(3, "runs of each condition", least=1)
    steps: int = setting(5000, "real steps in each", least=1, most=10_000_000)
    block: int = setting(200, "steps to collect, and then updates to make", least=1)
    updates: int = setting(1, "for each real step", least=1, most=1000)
    width: int = setting(256, "of its networks' two hidden layers", least=1, most=4096)
    tests: int = setting(
        0, "episodes that score the policy after each block; 0 takes its own", least=0, most=1000
    )
    batch: int = setting(64, "real transitions in an update", least=1, most=MOST_SIZE)
    real_start: int = setting(1000, "steps before learning starts", least=0)
    synthetic_start: int = setting(2000, "steps before forecasting starts", least=0)
    alpha: float = setting(0.05, "synthetic transitions for each real one in an update", least=0, most=1)
    forecasts: int = setting(16, "synthetic transitions made from each block", least=1, most=MOST_SIZE)
    draws: int = setting(1, "other actions for each of those", least=1, most=100)
    simulated: bool = setting(False, "add a control in which the simulator takes those actions")
    context: int = setting(50, "least steps of an episode that come before them", least=2)
    across: bool = setting(False, "forecast the latest steps, even across the ends of short episodes")
    interval: int = setting(
        0,
        "above 0, the paper's way: after so many updates, forecast sac.context steps of any past episode, in "
        "place of sac.forecasts, and give synthetic transitions an optimiser step of their own",
        least=0,
    )
    point: str = setting("mode", "what to take from a forecast", choices=("mean", "mode"))


@dataclass(kw_only=True)
class DiclSettings(MethodSettings):
    model: str = setting(SMALL_MODEL, "LLaMA-architecture model: hub id, folder, or random:SHAPE")
    data: DataSettings = field(default_factory=DataSettings)
    sac: SacSettings = field(default_factory=SacSettings)


def parse(words: Sequence[str]) -> DiclSettings:
    return over_preset(DiclSettings, "dicl", words)
