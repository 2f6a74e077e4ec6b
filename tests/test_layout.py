"""Which part may import which. Imports inside functions, and for types alone, count too."""

import ast
import graphlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llarp.config import schema
from llarp.config.installed import PolicySettings
from llarp.policy.settings import ModelSettings

ROOT = Path(__file__).parents[1]


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


TOPS = "llarp language_rearrangement llarp_base"
FILES = {module_of(path): path for top in TOPS.split() for path in (ROOT / top).rglob("*.py")}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def module_with(name):
    """The one that defines a name, which `llarp` may only pass on. Of another library, the name itself."""
    if name not in FILES and name.rpartition(".")[0] == "llarp":
        name = next(
            (its for its in imported_by(FILES["llarp"]) if its.endswith(name.removeprefix("llarp"))), name
        )
    return name if name in FILES or not within(name, TOPS) else module_with(name.rpartition(".")[0])


def within(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages.split())


IMPORTS = {module: set(map(module_with, imported_by(path))) for module, path in FILES.items()}
CORE = [
    module
    for module in FILES
    if within(module, "llarp.models llarp.policy llarp.rl llarp.training")
    and not within(module, "llarp.policy.features")
]
LAYERS = (
    "llarp_base",
    "language_rearrangement",
    "llarp.common",
    "llarp.config",
    # A part declares its settings beside it, and reading them needs no torch.
    " ".join(
        name
        for name in FILES
        if name.endswith(".settings") and within(name, "llarp.models llarp.policy llarp.rl")
    ),
    "llarp.config.installed llarp.config.presets llarp.config.settings",
    "llarp.storage",
    "llarp.config.parsing",
    "llarp.envs",
    "llarp.demonstrations",
    "llarp.models",
    "llarp.policy",
    "llarp.rl",
    "llarp.evaluation",
    "llarp.training",
    "llarp.bench",
    "llarp.cli llarp.__main__",
    "llarp.recipes",
    "llarp.methods",
)
"""From the bottom. A module is in the layer that names it most closely."""


def layer_of(module):
    named = [
        (len(name), n) for n, layer in enumerate(LAYERS) for name in layer.split() if within(module, name)
    ]
    return max(named)[1]


def reached_from(modules, through=TOPS):
    reached, left = set(), list(modules)
    while left:
        new = IMPORTS[left.pop()] - reached
        reached |= new
        left += [name for name in new if within(name, through)]
    return reached


def test_no_module_imports_from_a_layer_above_it():
    pairs = [
        (module, name) for module in IMPORTS.keys() - {"llarp"} for name in IMPORTS[module] if name in FILES
    ]
    assert len(pairs) > 500
    assert [(module, name) for module, name in pairs if layer_of(name) > layer_of(module)] == []


def test_nothing_imports_in_a_circle():
    graph = {module: names & FILES.keys() for module, names in IMPORTS.items() if within(module, "llarp")}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 100


def test_nothing_outside_a_method_or_the_recipes_imports_them():
    owners = [f"llarp.methods.{name}" for name in ("design", "dicl", "guided", "kalm", "rememberer")] + [
        "llarp.recipes"
    ]
    for owner in owners:
        others = [module for module in FILES if not within(module, owner)]
        assert [module for module in others if any(within(name, owner) for name in IMPORTS[module])] == []


def test_the_benchmark_needs_no_torch():
    reached = reached_from(module for module in FILES if within(module, "language_rearrangement"))
    assert "numpy" in reached
    assert [name for name in reached if within(name, "torch")] == []


def test_the_core_reaches_neither_the_benchmark_nor_what_makes_an_environment():
    reached = reached_from(CORE, through="llarp.envs llarp.policy")
    assert "llarp.envs.protocol" in reached
    assert [name for name in reached if within(name, "language_rearrangement llarp.envs.making")] == []


def test_parsing_can_make_no_environment_and_needs_no_model():
    reached = reached_from(["llarp.config.parsing"], through="llarp")
    assert "llarp.policy.settings" in reached
    assert [name for name in reached if within(name, "llarp.envs gymnasium transformers")] == []


def test_the_core_neither_imports_nor_names_a_feature_or_a_recipe():
    assert [
        name for name in reached_from(CORE, "") if within(name, "llarp.policy.features llarp.recipes")
    ] == []

    files = [path for name, path in FILES.items() if within(name, "llarp.policy.features llarp.recipes")]
    classes = {
        n.name for path in files for n in ast.parse(path.read_bytes()).body if isinstance(n, ast.ClassDef)
    }
    settings = schema.fields(PolicySettings).keys() - schema.fields(ModelSettings).keys()
    names = classes - {"Settings"} | {key.removeprefix("tied.").partition(".")[0] for key in settings}
    assert {"Validity", "own_state", "trust", "sighting_gain"} < names

    named = set()
    for module in CORE:
        nodes = list(ast.walk(ast.parse(FILES[module].read_bytes())))
        documentation = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Attribute):
                # A policy's own `history` is that of its runs.
                if node.attr in names and (node.attr != "history" or "settings" in ast.unparse(node)):
                    named.add((module, ast.unparse(node)))
            elif isinstance(node, ast.Constant) and node not in documentation:
                words = set(re.split(r"[.:=/]", str(node.value))) & names
                named |= {(module, word) for word in words if node.value != "history"}
    assert named == set()


@pytest.mark.slow
def test_llarp_mlp_trains_resumes_and_is_scored_with_the_recipes_and_the_methods_deleted(tmp_path):
    deleted = shutil.ignore_patterns("recipes", "methods", "__pycache__")
    shutil.copytree(ROOT / "llarp", tmp_path / "llarp", ignore=deleted)
    script = f"""
import sys
# An editable installation would fill them in from the checkout.
sys.modules["llarp.recipes"] = sys.modules["llarp.methods"] = None
import llarp, numpy
from released import stored_v1
from tiny_presets import tiny_words
assert llarp.__file__.startswith({str(tmp_path)!r})
words = ["preset=llarp_mlp", *tiny_words("preset=llarp_mlp", None)]
llarp.train(words)
assert "eval/total" in llarp.train([*words, "run.total_steps=8", "run.eval_episodes=1"]).metrics[1]
for word in ("preset=llarp", "preset=guided_cpu", "policy.head=grounded", "policy.replies=true"):
    assert llarp.main(["train", word]) == 2
policy = {str(ROOT / "tests/released/v2/policies/validity")!r}
assert numpy.allclose(stored_v1.probabilities(policy), numpy.load(policy + ".npy"), atol=1e-5)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path, ROOT, ROOT / "tests"]))}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
