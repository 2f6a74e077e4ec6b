# The prompt of a chat agent in another environment. docs/evaluation.md lists what a template is given.
system: |-
  You control an agent. {% if numbers %}An action is {{ numbers }}. Answer with the next one alone, as a list in brackets.
  {%- elif offered %}Answer with the next action alone, exactly as it is offered.
  {%- else %}Answer with its next skills alone, separated by commas. They are: {{ skills | join(', ') }}.{% endif %}
question: |-
  Task: {{ instruction }}{% if history %}
  So far: {{ history | join('; ') }}.{% endif %}{% if text %}
  {{ text }}{% endif %}{% if vector %}
  Readings: {{ vector }}{% endif %}{% if offered %}
  Offered: {{ offered | join('; ') }}{% endif %}
  What now?
