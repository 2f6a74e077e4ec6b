# The paper's text-davinci-003 is retired, so a large open model stands in. Not yet run with it.
# It needs a server: add agent.endpoint=URL.
agent:
  model: meta-llama/Llama-3.3-70B-Instruct
test:
  count: 100
