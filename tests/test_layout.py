"""Which part may import which. Imports inside functions, and for types alone, count too."""

import ast
import graphlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {
    module_of(p): p
    for top in ("llarp", "language_rearrangement", "llarp_base")
    for p in (ROOT / top).rglob("*.py")
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = {module: set(imported_by(path)) for module, path in FILES.items()}


def within(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages.split())


CORE = "llarp.models llarp.policy llarp.rl llarp.training"
WITHOUT_AN_ENVIRONMENT = (
    "llarp.envs.protocol llarp.envs.translation llarp.envs.actions llarp.envs.observations llarp.envs.seeds "
    "llarp.envs.batching llarp.envs.minigrid_pixels llarp.envs.normalisers llarp.envs.layers"
)


@pytest.mark.parametrize(
    ("importers", "forbidden", "allowed"),
    [
        ("language_rearrangement", "torch llarp", ""),
        ("llarp", "llarp.methods", ""),
        (CORE, "language_rearrangement", ""),
        (CORE, "llarp.envs", WITHOUT_AN_ENVIRONMENT),
        (WITHOUT_AN_ENVIRONMENT, "language_rearrangement llarp.envs.making llarp.envs.checked_env", ""),
        ("llarp.models", "llarp.policy llarp.rl llarp.training llarp.evaluation", ""),
        ("llarp.policy", "llarp.rl llarp.training llarp.evaluation", ""),
        ("llarp.rl", "llarp.training llarp.evaluation", ""),
    ],
)
def test_import_rules(importers, forbidden, allowed):
    modules = [module for module in IMPORTS if within(module, importers) and not within(module, forbidden)]
    assert modules
    breaches = [
        (m, n) for m in modules for n in IMPORTS[m] if within(n, forbidden) and not within(n, allowed)
    ]
    assert breaches == []


@pytest.mark.parametrize("depth", [2, 9], ids=["packages", "modules"])
def test_nothing_imports_in_a_circle(depth):
    def unit(name):
        while name not in FILES:
            name = name.rpartition(".")[0]
        # Parts declare their settings beside them, with one half of llarp.config. The other half joins them.
        is_apart = name.endswith((".settings", "config.parsing", "config.implied"))
        return name if is_apart else ".".join(name.split(".")[:depth])

    graph = {}
    for module in (module for module in IMPORTS if module.startswith("llarp.")):
        others = {unit(name) for name in IMPORTS[module] if within(name, "llarp")}
        graph.setdefault(unit(module), set()).update(others - {unit(module)})
    # `Policy.act` is a front for the actor, which is built on the policy.
    graph.get("llarp.policy.policy", set()).discard("llarp.policy.player")
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 10


def test_llarp_trains_resumes_and_is_scored_with_the_other_methods_deleted(tmp_path):
    shutil.copytree(
        ROOT / "llarp", tmp_path / "llarp", ignore=shutil.ignore_patterns("methods", "__pycache__")
    )
    script = f"""
import sys, llarp, numpy, stored_v1
sys.modules["llarp.methods"] = None
assert llarp.__file__.startswith({str(tmp_path)!r})
smoke = {{"preset": "smoke", "run.eval_episodes": 0}}
llarp.train(smoke | {{"run.total_steps": 1}})
assert "eval/total" in llarp.train(smoke | {{"run.total_steps": 200, "run.eval_episodes": 1}}).metrics[1]
assert llarp.main(["train", "preset=cpu"]) == llarp.main(["train", "policy.head=grounded"]) == 2
policy = {str(ROOT / "tests/released/v2/policies/validity")!r}
assert numpy.allclose(stored_v1.probabilities(policy), numpy.load(policy + ".npy"), atol=1e-5)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path, ROOT, ROOT / "tests"]))}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
