# Eureka's number of proposals, for a large model at agent.endpoint. Not yet run.
rounds: 5
proposals: 16
episodes: 100
seeds: 5
