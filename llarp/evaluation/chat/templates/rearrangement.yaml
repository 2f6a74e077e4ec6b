# The prompt of a chat agent in Language Rearrangement. docs/evaluation.md lists what a template is given.
system: |-
  You plan for a home robot with one hand. Answer with its skills alone, separated by commas.
  {{ skill_list }}
# Model-written, in wordings of the training families.
examples:
- task: Move the plate from the sink to the sofa.
  answer: nav sink, pick plate, nav sofa, place sofa
- task: Open up the fridge.
  answer: nav fridge, open fridge
- task: Take the can off the TV stand.
  answer: nav TV stand, pick can, nav black table, place black table
question: |-
  {{ instruction }}{% if history %}
  So far: {{ history | join('; ') }}. {{ situation }} {{ 'If the task is done, answer stop.' if has_stop else 'The task is not done yet.' }} What now?{% endif %}
