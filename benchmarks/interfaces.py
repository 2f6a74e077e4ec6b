"""CPU time of the commands, of `policy.act`, and of training in other environments: interfaces.py [PART ...].

The parts are `commands`, `acting` and `training`. Set OMP_NUM_THREADS=1, since a thread that waits
counts too. It needs minigrid, ale-py, OpenCV and Minari.
"""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time

import gymnasium
from growth import settings_of

import llarp

UNEVALUATED = ["run.eval_episodes=0", "wandb.mode=disabled", "device=cpu"]
ONE_STEP = ["run.total_steps=1", "ppo.rollout_steps=1"]
ACTS = 200


def command(words, **environment):
    """Its seconds, from the interpreter's start to its exit."""
    before = os.times()
    options = {"env": os.environ | environment, "input": b"q\n", "capture_output": True}
    subprocess.run([sys.executable, *words], check=True, **options)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def commands():
    def llarp_command(words, more=(), **environment):
        return command(["-m", "llarp", *words.split(), *more], **environment)

    yield "llarp --help", llarp_command("--help"), "s"
    yield "llarp play, compiling the ray caster", llarp_command("play", NUMBA_CACHE_DIR="numba"), "s"
    yield "llarp play", llarp_command("play", NUMBA_CACHE_DIR="numba"), "s"
    for count in (10, 100):
        for words in (f"eval policy=random count={count}", f"record policy=planner count={2 * count}"):
            out = f"out={words.split()[0]}-v{count}"
            yield f"llarp {words}", llarp_command(words, [out], NUMBA_CACHE_DIR="numba"), "s"
        yield f"llarp report, of {11 * count:,} episodes", llarp_command(f"report eval-v{count}"), "s"
    importing = "import gc, os; gc.disable(); import timm; from transformers import LlamaModel; os._exit(0)"
    yield "importing torch, timm and transformers", command(["-c", importing]), "s"
    for words in ("train preset=smoke", "train env=CartPole-v1", "train preset=llarp_mlp task.pool=10"):
        more = [*UNEVALUATED, *ONE_STEP, f"run.dir={tempfile.mkdtemp(dir='.')}"]
        yield f"llarp {words}, one step", llarp_command(words, more, NUMBA_CACHE_DIR="numba"), "s"


def trained(settings, callbacks=()):
    with contextlib.redirect_stdout(io.StringIO()):
        return llarp.train(
            [*UNEVALUATED, *settings, f"run.dir={tempfile.mkdtemp(dir='.')}"], callbacks
        ).policy


def act_ms(policy, env, acts=ACTS, greedy=False):
    """An episode's first is left out, since it reads the instruction."""
    seconds = []
    while len(seconds) < acts:
        observation, info = env.reset(seed=len(seconds))
        policy.reset(seed=0)
        action = policy.act(observation, info, greedy=greedy)
        while len(seconds) < acts:
            observation, _, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                break
            began = time.process_time()
            action = policy.act(observation, info, greedy=greedy)
            seconds.append(time.process_time() - began)
    return 1000 * sum(seconds) / acts


def acting():
    policy = trained(["env=CartPole-v1", *ONE_STEP])
    yield "policy.act, env=CartPole-v1", act_ms(policy, gymnasium.make("CartPole-v1")), "ms"
    for preset in ("smoke", "llarp_mlp"):
        policy = trained([f"preset={preset}", "task.pool=10", *ONE_STEP])
        env = gymnasium.make("LanguageRearrangement-v0", image_size=policy.settings.image_size)
        yield f"policy.act, preset={preset}", act_ms(policy, env), "ms"


def step_ms(settings, updates):
    """Over so many updates after the first."""
    marks = []

    def note(policy, metrics):
        marks.append((time.process_time(), metrics["steps"]))
        return len(marks) > updates

    policy = trained(settings, [note])
    (began, first), (ended, last) = marks[0], marks[-1]
    return policy, 1000 * (ended - began) / (last - first)


def training():
    yield "a step of training, env=CartPole-v1", step_ms(["env=CartPole-v1"], 4)[1], "ms"
    for size in (100, 1000):
        named, *_ = settings_of("offered", size)
        policy, ms = step_ms([named], 1)
        yield f"a step of training, {size:,} offered texts", ms, "ms"
        env = gymnasium.make(named.removeprefix("env="), disable_env_checker=True)
        yield f"policy.act, {size:,} offered texts", act_ms(policy, env, 20), "ms"
        yield f"policy.act, {size:,} offered texts, greedy", act_ms(policy, env, 10, greedy=True), "ms"
    for preset in ("vlm", "atari"):
        for rows in (4, 16):
            words = [f"preset={preset}", f"ppo.num_envs={rows}"]
            yield f"a step of training, {' '.join(words)}", step_ms(words, 2)[1], "ms"


if __name__ == "__main__":
    parts = {part.__name__: part for part in (commands, acting, training)}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["LLARP_CACHE"] = folder
        for name in sys.argv[1:] or parts:
            for what, amount, unit in parts[name]():
                print(f"{what:<60}{amount:8.2f} {unit}", flush=True)
