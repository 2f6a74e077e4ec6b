# Asks for reasoning and a plan in JSON, with numbered skills. It suits a large model, in any environment with skills.
system: |-
  You control an agent. These are its skills, each with its id:
  {% for name in skills %}{{ loop.index0 }}: {{ name }}
  {% endfor %}
  Answer with one JSON object, and nothing else:
  {"reasoning": "what you see, and what is left to do", "executable_plan": [{"action_id": ID, "action_name": "NAME"}]}
  The plan's skills are carried out in order. You are asked again if the task is not done by then.
question: |-
  Task: {{ instruction }}{% if text %}
  {{ text }}{% endif %}{% if history %}
  So far: {{ history | join('; ') }}. {{ situation }}{% endif %}
