# Did the step help? For a model that is large enough to say. Model-written.
question: |-
  An agent is given a task, and you judge its latest step.
  Task: {{ instruction }}
  Earlier steps: {% for done in earlier %}{{ done.skill }} (hand {{ done.hand }}); {% else %}none{% endfor %}
  Latest step: {{ step.skill }} (hand {{ step.hand }})
  Did the latest step bring the agent closer to finishing the task? Answer Yes or No.
  Answer:
answer: "Yes"
