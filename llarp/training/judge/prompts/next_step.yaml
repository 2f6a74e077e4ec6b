# How likely is the skill's argument as the next line of a plan? For a local model. Model-written.
question: |-
  Task: Hang the towel from the basket on the hook.
  (hand empty) walk: the basket
  (hand fills) grab: the towel
  (hand full) walk: the hook
  (hand empties) drop: the hook

  Task: It is dark, so switch on the lamp.
  (hand empty) walk: the lamp
  (hand empty) press: the lamp

  Task: The shed needs the ladder, which leans on the old fence.
  (hand empty) walk: the old fence
  (hand fills) grab: the ladder
  (hand full) walk: the shed
  (hand empties) drop: the shed

  Task: {{ instruction }}
  (hand {{ step.hand }}){% if step.argument %} {{ step.verb }}: the{% endif %}
answer: "{{ step.argument or step.verb }}"
