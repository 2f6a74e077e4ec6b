"""GRPO with the preset `words` against TRL's, in turns: against_trl.py [TURNS]. It needs `pip install trl`.

An episode is one step, which is TRL's own case: read an instruction, and write the first skill of its plan.
Both have the preset's model and LoRA, four groups of eight, one optimiser step for them, and no reference.
Ours spells under a mask of the skills. TRL writes freely, up to a line's end or the longest skill's length.
"""

import sys
import tempfile
import time
from statistics import median

import gymnasium
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import llarp
from language_rearrangement import SKILLS, training_episodes
from llarp.config.parsing import train_settings

GROUP = 8
EPISODES = 32
UPDATES = 3
"""In each turn. The first is not timed."""
WORDS = train_settings(["preset=words"]).policy
NAMES = [f"{skill.verb} {skill.argument}".strip() for skill in SKILLS]


def questions(count: int = 256) -> list[tuple[str, str]]:
    """Each instruction, and its answer."""
    env = gymnasium.make("LanguageRearrangement-v0", draw="none", image_size=16).unwrapped
    found = []
    for episode in training_episodes(count):
        env.play_only(episode)
        env.reset()
        found.append((episode.instruction, NAMES[env.task.planner_skill()]))
    return found


class FirstSkill(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(len(SKILLS))

    def __init__(self) -> None:
        self.metadata = {"skills": [(skill.verb, skill.argument) for skill in SKILLS]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.instruction, self.answer = QUESTIONS[self.np_random.integers(len(QUESTIONS))]
        return {"instruction": self.instruction}, {}

    def step(self, action):
        is_right = NAMES[action] == self.answer
        return {"instruction": self.instruction}, float(is_right), True, False, {"success": is_right}


def ours(preamble: str | None, folder: str) -> float:
    """The seconds from one update's end to the next."""
    ends = []
    settings = {
        "preset": "words",
        "env": "FirstSkill-v0",
        "algorithm": "grpo",
        "device": "cpu",
        "policy.preamble": preamble,
        "ppo.num_envs": EPISODES,
        "ppo.group_size": GROUP,
        "ppo.minibatches": 1,
        "ppo.micro_batch_tokens": 4096,
        "run.total_steps": UPDATES * EPISODES,
        "run.eval_episodes": 0,
        "run.dir": folder,
        "wandb.mode": "disabled",
    }
    llarp.train(settings, callbacks=[lambda *_: ends.append(time.perf_counter())])
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def trls(preamble: str | None, folder: str) -> float:
    ends = []

    class Timer(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    def is_right(completions, answer, **_):
        return [float(written.strip() == right) for written, right in zip(completions, answer, strict=True)]

    tokenizer = AutoTokenizer.from_pretrained(WORDS.language, eos_token="Ċ")
    rows = [
        {
            "prompt": (preamble or "") + WORDS.prompt.format(instruction=text) + WORDS.start_word,
            "answer": right,
        }
        for text, right in QUESTIONS
    ]
    config = GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": torch.float32},
        # By default it recomputes each layer, which is slower.
        gradient_checkpointing=False,
        num_generations=GROUP,
        per_device_train_batch_size=GROUP,
        gradient_accumulation_steps=EPISODES // GROUP,
        max_completion_length=max(len(tokenizer.encode(f" {name}\n")) for name in NAMES),
        beta=0,
        max_steps=UPDATES,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = LoraConfig(r=WORDS.lora_rank, lora_alpha=2 * WORDS.lora_rank, target_modules=["q_proj", "v_proj"])
    GRPOTrainer(
        WORDS.language,
        is_right,
        config,
        Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[Timer()],
        peft_config=lora,
    ).train()
    return (ends[-1] - ends[0]) / (len(ends) - 1)


if __name__ == "__main__":
    QUESTIONS = questions()
    gymnasium.register("FirstSkill-v0", FirstSkill, max_episode_steps=1)
    lines = []
    for name, preamble in (("with the preset's examples", WORDS.preamble), ("with no examples", None)):
        turns = []
        for _ in range(int(sys.argv[1]) if sys.argv[1:] else 3):
            with tempfile.TemporaryDirectory() as folder:
                turns.append((ours(preamble, f"{folder}/ours"), trls(preamble, f"{folder}/trl")))
        rates = [EPISODES / median(seconds) for seconds in zip(*turns, strict=True)]
        ratios = [theirs / own for own, theirs in turns]
        lines.append(
            f"{name}: {rates[0]:.1f} steps a second against {rates[1]:.1f}, which is {median(ratios):.1f} "
            f"times as many ({min(ratios):.1f} to {max(ratios):.1f})"
        )
    print(*lines, sep="\n")
