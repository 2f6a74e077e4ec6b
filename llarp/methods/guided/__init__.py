"""The guided agent: a second model's plan, affordances and hand-written memory rules, weighed by PPO.

It is not LLaRP. It joins the core through `settings.py`.
"""
