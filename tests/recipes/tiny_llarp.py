"""The preset llarp, with tiny random models."""

from tiny import SMALL_FEATURES

LLARP = (
    *("preset=llarp", "run.dir=run", "device=cpu", "wandb.mode=disabled"),
    *("run.total_steps=512", "run.checkpoint_every=2", "run.eval_episodes=0"),
    *("task.pool=100", "task.arrangements=1", "task.patience=20"),
    *("policy.language=random:tiny", "policy.step_layers=1", "policy.int8_prefill=false"),
    # A random model has no use for worked examples.
    *("policy.preamble=null", "policy.prompt={instruction}"),
    *("policy.vision=random:test_resnet:stage0", "policy.image_size=32"),
    *("policy.adapter_width=32", "policy.head_width=32", *SMALL_FEATURES),
    *("ppo.num_envs=8", "ppo.rollout_steps=16", "ppo.minibatches=2"),
)
