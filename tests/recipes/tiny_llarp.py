"""The preset llarp as the third release had it, with validity, and with tiny random models."""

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
    *("policy.validity=true", "policy.history_counts=false"),
    *("policy.gives_way=false", "policy.tied.left_discount=2", "policy.reply.least_weight=0.1"),
    *("ppo.epochs=1", "ppo.learning_rate=1e-3", "ppo.self_imitation_weight=0", "ppo.entropy_weight=0.05"),
    *("ppo.num_envs=8", "ppo.rollout_steps=16", "ppo.minibatches=2", "ppo.verb_entropy_weight=0"),
)
