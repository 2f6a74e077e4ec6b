"""Crafter's own score of an evaluation: python examples/crafter_score.py runs/crafter/eval/episodes.jsonl

With s the percentage of episodes that unlock an achievement, it is exp(mean of ln(1 + s)) - 1.
"""

import json
import sys
from pathlib import Path
from statistics import fmean, geometric_mean

episodes = [json.loads(line)["info"]["achievements"] for line in Path(sys.argv[1]).read_text().splitlines()]
rates = {name: 100 * fmean(counts[name] > 0 for counts in episodes) for name in episodes[0]}
for name, rate in rates.items():
    print(f"{name:20} {rate:5.1f}%")
print(f"{'score':20} {geometric_mean(1 + rate for rate in rates.values()) - 1:5.2f}%")
