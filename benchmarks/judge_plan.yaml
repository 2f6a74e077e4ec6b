# Another way to ask the judge: the whole skill as the next step of a plan, after all earlier ones. Model-written.
question: |-
  Task: Hang the towel from the basket on the hook.
  Steps: walk basket, grab towel, walk hook, drop hook.

  Task: It is dark, so switch on the lamp.
  Steps: walk lamp, press lamp.

  Task: {{ instruction }}
  Steps:{% for done in earlier %} {{ done.skill }},{% endfor %}
answer: "{{ step.skill }}"
