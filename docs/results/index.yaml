# The rows of docs/results.md. Each folder holds the results.json that its command wrote.
habitat:
  - name: "`llarp`, trained in the built-in world"
    folders: llarp-in-habitat-?
    command: llarp eval policy=runs/llarp-SEED world=habitat episodes=data/datasets
  - name: "`llarp`, blind, trained in the built-in world"
    folders: llarp_blind-in-habitat-?
    command: llarp eval policy=runs/llarp_blind-0 world=habitat episodes=data/datasets
  - name: "`llarp`, continued in Habitat"
    folders: llarp_tuned-?
    command: >-
      llarp train preset=llarp run.seed=1 run.start_from=runs/llarp-1 world=habitat run.total_steps=20000
      ppo.learning_rate=5e-4 run.evaluate_on=data/datasets run.dir=runs/llarp_tuned-1
  - name: "`llarp_long`, trained in the built-in world"
    folders: llarp_long-in-habitat-?
    command: >-
      llarp train preset=llarp_long run.seed=SEED run.dir=runs/llarp_long-SEED;
      llarp eval policy=runs/llarp_long-SEED world=habitat episodes=data/datasets
  - name: "`llarp_long`, continued in Habitat"
    folders: llarp_long_tuned-?
    command: >-
      llarp train preset=llarp_long run.seed=1 run.start_from=runs/llarp_long-1 world=habitat run.total_steps=20000
      ppo.learning_rate=5e-4 run.evaluate_on=data/datasets run.dir=runs/llarp_long_tuned-1
  - name: "`cpu`, trained in Habitat"
    folders: habitat-0
    command: llarp train world=habitat run.evaluate_on=data/datasets run.dir=runs/habitat
  - name: "`cpu`, trained in the built-in world"
    folders: cpu-in-habitat-0
    command: llarp train run.dir=runs/cpu-0; llarp eval policy=runs/cpu-0 world=habitat episodes=data/datasets
benchmark:
  - name: "`llarp`"
    curve: llarp
    folders: llarp-?
    command: llarp train preset=llarp run.seed=SEED run.dir=runs/llarp-SEED
  - name: "`llarp_long`"
    folders: llarp_long-?
    command: llarp train preset=llarp_long run.seed=SEED run.dir=runs/llarp_long-SEED
  - name: "`llarp`, by GRPO"
    curve: llarp, GRPO
    folders: llarp_grpo-?
    command: llarp train preset=llarp algorithm=grpo run.seed=SEED run.dir=runs/llarp_grpo-SEED
  - name: "`llarp`, blind"
    folders: llarp_blind-?
    command: llarp train preset=llarp policy.blind=true run.seed=SEED run.dir=runs/llarp_blind-SEED
  - name: "`llarp`, random layers"
    folders: llarp_random-?
    command: llarp train preset=llarp policy.pretrained=embeddings run.seed=SEED run.dir=runs/llarp_random-SEED
  - name: "`llarp`, first six layers"
    folders: llarp_first-?
    command: llarp train preset=llarp policy.layers=6 run.seed=SEED run.dir=runs/llarp_first-SEED
  - name: "`llarp_mlp`"
    curve: llarp_mlp
    folders: llarp_mlp
    command: llarp train preset=llarp_mlp precision=bf16 run.total_steps=1070905
  - name: "`llarp_mlp`, imitation on `move` alone"
    folders: llarp_mlp-imitation
    command: >-
      llarp train preset=llarp_mlp task.families=[move] run.imitation_steps=150000 run.total_steps=150000 task.pool=5000
      ppo.entropy_weight=0 ppo.epochs=3 ppo.learning_rate=1e-3 run.eval_episodes=0 run.dir=runs/llarp_mlp-imitation;
      llarp eval policy=runs/llarp_mlp-imitation splits=[train] count=500
  - name: "`cpu_long`"
    curve: cpu_long
    folders: cpu_long-?
    command: llarp train preset=cpu_long run.seed=SEED run.dir=runs/cpu_long-SEED
  - name: "`cpu_long`, official files"
    folders: official-0
    command: llarp eval policy=runs/cpu_long-0 episodes=FOLDER
  - name: "`cpu`"
    curve: cpu
    folders: cpu-?
    command: llarp train run.seed=SEED run.dir=runs/cpu-SEED
  - name: "`random_layers`"
    curve: random layers
    folders: random_layers
    command: llarp train preset=random_layers
  - name: "`scratch`"
    curve: Scratch
    folders: scratch
    command: llarp train preset=scratch
  - name: "`blind`"
    curve: blind
    folders: blind
    command: llarp train preset=blind
  - name: "`lstm_flan`"
    curve: LSTM-Flan
    folders: lstm_flan
    command: llarp train preset=lstm_flan run.total_steps=20000 run.eval_episodes=20
  - name: "`lstm_llama`"
    curve: LSTM-LLaMA
    folders: lstm_llama
    command: llarp train preset=lstm_llama run.total_steps=10000 run.eval_episodes=10
  - name: Imitation alone
    folders: imitation
    command: llarp train preset=imitation run.eval_episodes=10
  - name: Imitation, then PPO
    folders: warm
    command: llarp train preset=imitation run.total_steps=40000 run.dir=runs/warm
  - name: "`cpu`, continued on an evaluation family"
    folders: more
    command: llarp train run.start_from=runs/cpu-0 task.families=[move_all] run.total_steps=20000 run.dir=runs/more
  - name: Zero-shot `llm`
    folders: llm
    command: llarp eval policy=llm count=4
  - name: "`random`"
    folders: random
    command: llarp eval policy=random
ladder:
  - name: "`llarp_mlp`"
    folders: ladder0-?
    command: >-
      llarp train preset=llarp_mlp run.total_steps=72000 run.dir=runs/ladder0-0
  - name: "+ `llarp`'s training settings"
    folders: ladder1-?
    command: >-
      llarp train preset=llarp policy.language=HuggingFaceTB/SmolLM2-135M-Instruct policy.validity=false policy.history=false
      policy.preamble=null policy.prompt={instruction} policy.head=flat policy.layers=4 policy.step_layers=null
      run.dir=runs/ladder1-0
  - name: "+ late entry"
    folders: ladder2-?
    command: >-
      llarp train preset=llarp policy.language=HuggingFaceTB/SmolLM2-135M-Instruct policy.validity=false policy.history=false
      policy.preamble=null policy.prompt={instruction} policy.head=flat run.dir=runs/ladder2-0
  - name: "+ the tied decoder"
    folders: ladder3-?
    command: >-
      llarp train preset=llarp policy.language=HuggingFaceTB/SmolLM2-135M-Instruct policy.validity=false policy.history=false
      policy.preamble=null policy.prompt={instruction} run.dir=runs/ladder3-0
  - name: "+ the few-shot prompt"
    folders: ladder4-?
    command: >-
      llarp train preset=llarp policy.language=HuggingFaceTB/SmolLM2-135M-Instruct policy.validity=false policy.history=false
      run.dir=runs/ladder4-0
  - name: "+ history features"
    folders: ladder5-?
    command: >-
      llarp train preset=llarp policy.language=HuggingFaceTB/SmolLM2-135M-Instruct policy.validity=false
      run.dir=runs/ladder5-0
  - name: "+ learned validity"
    folders: ladder6-?
    command: >-
      llarp train preset=llarp policy.language=HuggingFaceTB/SmolLM2-135M-Instruct run.dir=runs/ladder6-0
  - name: "+ the 360M model, which is `llarp`"
    folders: llarp-?
    command: llarp train preset=llarp run.seed=SEED run.dir=runs/llarp-SEED
harder:
  - name: "`llarp_harder`"
    folders: llarp_harder-?
    command: >-
      llarp train preset=llarp_harder run.eval_episodes=0 run.seed=SEED run.dir=runs/llarp_harder-SEED;
      llarp eval policy=runs/llarp_harder-SEED splits=[train] count=500
  - name: "`llarp_harder`, blind"
    folders: llarp_harder_blind-?
    command: >-
      llarp train preset=llarp_harder policy.blind=true run.eval_episodes=0 run.seed=SEED run.dir=runs/llarp_harder_blind-SEED;
      llarp eval policy=runs/llarp_harder_blind-SEED splits=[train] count=500
  - name: "`llarp_harder`, twice the steps, γ 0.92"
    folders: llarp_harder_longer-?
    command: >-
      llarp train preset=llarp_harder run.total_steps=144000 ppo.gamma=0.92 run.eval_episodes=0 run.dir=runs/llarp_harder_longer-0;
      llarp eval policy=runs/llarp_harder_longer-0 splits=[train] count=500
  - name: "`llarp_harder`, twice the steps, γ 0.92, blind"
    folders: llarp_harder_longer_blind-?
    command: >-
      llarp train preset=llarp_harder run.total_steps=144000 ppo.gamma=0.92 precision=fp32 policy.blind=true run.eval_episodes=0
      run.dir=runs/llarp_harder_longer_blind-0; llarp eval policy=runs/llarp_harder_longer_blind-0 splits=[train] count=500
babyai:
  - name: "`llarp_babyai`"
    curve: GoToLocal, llarp_babyai
    folders: llarp_babyai-?
    command: llarp train preset=llarp_babyai run.seed=SEED run.dir=runs/llarp_babyai-SEED
  - name: "`babyai`, trained on GoToObj"
    curve: GoToObj, babyai
    folders: babyai
    command: llarp train preset=babyai
  - name: random play
    folders: random-obj
    command: llarp eval policy=random env=BabyAI-GoToObj-v0 count=500
  - name: "`babyai`, trained on GoToLocal"
    curve: GoToLocal, babyai
    folders: local
    command: llarp train preset=babyai env=BabyAI-GoToLocal-v0
  - name: random play
    folders: random-local
    command: llarp eval policy=random env=BabyAI-GoToLocal-v0 count=500
