"""Kept policies, model cards, and the Hub, which here is a loopback server."""

import base64
import hashlib
import json
import re
import shutil
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from unittest.mock import patch

import pytest
import safetensors.torch
import torch
from helpers import loopback
from huggingface_hub import ModelCard, constants
from processes import SMOKE, metrics, weights
from tiny import FEATURED, saved_llama, tiny_env, tiny_policy

from llarp import InputError, Policy
from llarp.evaluation import statistics
from llarp.storage import model_card

TRAIN = "train", *SMOKE, *FEATURED, "ppo.num_envs=2", "ppo.rollout_steps=4", "ppo.anneal=false"
EVAL = "eval", "splits=[train]", "count=2", "out=out", "gif_episodes=0", "report_frames=0"
COMMIT = "c0ffee" + "0" * 34
CARD = Path("mine/README.md")


def same(policy, file):
    stored = safetensors.torch.load_file(file)
    return all(weight.equal(stored[name]) for name, weight in policy.trained_parameters().items())


def test_the_best_policy_by_validation_is_kept_across_a_restart_and_so_is_one_every_so_often(llarp):
    shares, summarise = iter([0.2, 0.9, 0.5, 0.6]), statistics.summarise

    def scripted(played):
        summary, share = summarise(played), next(shares)
        return summary | {"splits": {name: s | {"success": share} for name, s in summary["splits"].items()}}

    words = *TRAIN, "run.validate_every=8", "run.keep_every=8", "run.validation_episodes=1"
    with (
        patch.object(statistics, "summarise", scripted),
        patch("llarp.evaluation.animation.showcase", return_value=[]),
    ):
        for steps in (16, 32):
            assert llarp(*words, f"run.total_steps={steps}")[0] == 0
    kept = {p.name: (p / "model.safetensors").read_bytes() for p in Path("run/policies").iterdir()}
    assert (set(kept), len(set(kept.values()))) == ({f"step-{n}" for n in (8, 16, 24, 32)}, 4)
    assert Path("run/best/model.safetensors").read_bytes() == kept["step-16"]
    for policy, steps in (("run/best", 16), ("run/policies/step-24", 24)):
        assert llarp(*EVAL, f"policy={policy}")[0] == 0
        assert json.loads(Path("out/results.json").read_text())["training"][-1]["steps"] == steps
    assert "validation_efficiency/train" in metrics(Path("run"))[0]


def test_the_best_policy_is_set_aside_when_the_validation_changes_and_is_marked_under_any_name(llarp):
    words = *TRAIN, "run.validate_every=8"
    with patch("llarp.evaluation.animation.showcase", return_value=[]):
        llarp(*words, "run.total_steps=8", "run.validation_episodes=2")
        of_two = Path("run/best/config.json").read_bytes()
        llarp(*words, "run.total_steps=16", "run.validation_episodes=1")
    assert Path("run/best-earlier/config.json").read_bytes() == of_two
    assert Policy.from_pretrained("run/best").scores["splits"]["train"]["episodes"] == 1
    shutil.copytree("run/best", "copy")
    for policy, is_marked in (("copy", True), ("run", False)):
        llarp(*EVAL, f"policy={policy}")
        llarp("report", "out", "out=table.md")
        assert ("(chosen on test tasks" in Path("table.md").read_text()) == is_marked


def test_a_checkpoint_file_is_a_policy_wherever_it_lies(llarp):
    llarp(*TRAIN, "run.total_steps=24", "run.checkpoint_every=1", "run.keep_every=8")
    shutil.copy("run/checkpoints/update-00000002.safetensors", file := Path("mine.safetensors"))
    assert same(Policy.from_pretrained(file), "run/policies/step-16/model.safetensors")
    assert llarp(*EVAL, f"policy={file}")[0] == 0
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert "is damaged" in llarp(*EVAL, f"policy={file}")[1]
    assert "only if run.validate_every" in llarp(*EVAL, "policy=run/best")[1]


def test_the_card_has_training_and_the_scores_of_these_very_weights_and_keeps_a_users_edits(llarp):
    llarp(*TRAIN, "run.total_steps=8", "run.eval_episodes=1", "algorithm=grpo", "ppo.group_size=2")
    card, results = (
        ModelCard.load("run/policy/README.md"),
        json.loads(Path("run/eval/results.json").read_text()),
    )
    assert card.data.library_name == "llarp"
    assert f"| builtin | generated | grpo | 0 | {results['training'][0]['steps']} | 0 |" in card.text
    assert f"| **total** |  | {results['total']:.1%} |" in card.text
    assert ("World: builtin" in card.text, "| random weights |" in card.text) == (True, True)
    llarp(*TRAIN, "run.total_steps=99")
    assert "not been evaluated" in Path("run/policy/README.md").read_text()
    Path("run/policy/README.md").write_text("Mine.")
    assert (llarp(*TRAIN, "run.total_steps=120")[0], Path("run/policy/README.md").read_text()) == (0, "Mine.")


@pytest.fixture
def policy(monkeypatch, tmp_path):
    """Scored, and saved in `mine`."""
    monkeypatch.chdir(tmp_path)
    policy = tiny_policy(tiny_env(), head="flat")
    train_on(policy, steps=100, success=0.25)
    policy.save_pretrained("mine")
    return policy


@torch.no_grad()
def train_on(policy, steps, success=None, **record):
    next(iter(policy.trained_parameters().values())).add_(1)
    run = {
        "world": "builtin",
        "algorithm": "ppo",
        "seed": 0,
        "steps": steps,
        "imitation_steps": 0,
        "seconds": 1,
    }
    policy.history = [run | record]
    split = {"episodes": 4, "success": success, "efficiency": 0.5}
    policy.scores = success and {"notes": [f"After {steps}."], "splits": {"train": split}, "total": success}


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new, 1))


@pytest.mark.parametrize("edited", [b"license: mit\n", b"Caf\xe9"])
def test_a_card_follows_the_weights_until_it_is_edited(policy, caplog, edited):
    CARD.write_bytes(CARD.read_bytes().replace(b"\n", b"\r\n"))
    train_on(policy, 200, 0.75)
    policy.save_pretrained(folder := CARD.parent.resolve())
    assert re.findall(r"[\d.]+%|After \d+", CARD.read_text()) == ["After 200", "75%", "75.0%"]
    CARD.write_bytes(mine := CARD.read_bytes() + edited)
    for steps in (300, 400):
        train_on(policy, steps, 0.5)
        policy.save_pretrained(folder)
    assert (CARD.read_bytes(), caplog.text.count("may be out of date")) == (mine, 1)
    assert same(policy, "mine/model.safetensors")


@pytest.mark.parametrize("release", ["v2", "v3"])
@pytest.mark.parametrize("added", ["", "Ask Ada."])
def test_a_card_of_an_earlier_release_is_written_again_unless_it_was_edited(policy, release, added):
    old = shutil.copytree(Path(__file__).parents[1] / f"released/{release}/run/policy", Path("old"))
    (old / "README.md").write_text(before := (old / "README.md").read_text() + added)
    policy.save_pretrained(old)
    assert (old / "README.md").read_text() == (before if added else CARD.read_text())


@torch.no_grad()
def test_a_copy_has_no_scores_once_a_weight_has_changed(policy):
    loaded = Policy.from_pretrained("mine")
    loaded.save_pretrained("copy")
    assert Path("copy/README.md").read_text() == CARD.read_text()
    next(iter(loaded.trained_parameters().values())).add_(1)
    loaded.save_pretrained("copy")
    assert "%" not in Path("copy/README.md").read_text()
    assert json.loads(Path("copy/config.json").read_text())["scores"] is None


def test_a_finished_run_that_is_started_again_keeps_its_scores_and_its_one_evaluation(llarp):
    words = *TRAIN, "run.total_steps=8", "run.eval_episodes=1"
    with patch("llarp.evaluation.animation.showcase", return_value=[]):
        llarp(*words)
        before = {file.name: file.read_bytes() for file in Path("run/policy").iterdir()}
        assert llarp(*words)[0] == 0
    assert {file.name: file.read_bytes() for file in Path("run/policy").iterdir()} == before
    assert [folder.name for folder in Path("run").glob("eval*")] == ["eval"]


class Repository(dict):
    """The files of `me/mine`."""

    private = None
    """None until it has been made."""
    before_a_commit = None
    """Files that someone else commits just before a push does."""

    @property
    def commit(self):
        return hashlib.sha1(repr(self).encode()).hexdigest()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    stored = Repository()

    class Handler(BaseHTTPRequestHandler):
        def answer(self, body, status=200, **headers):
            content = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for key, value in {"Content-Length": len(content), **headers}.items():
                self.send_header(key.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(content * (self.command != "HEAD"))

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path.endswith("/repos/create"):
                if stored.private is not None:
                    return self.answer({"url": f"{url}/me/mine"}, 409)
                asked = json.loads(body)
                stored.private = bool(asked.get("private")) or asked.get("visibility") == "private"
            if "/preupload/" in self.path:
                files = json.loads(body)["files"]
                return self.answer(
                    {"files": [f | {"uploadMode": "regular", "shouldIgnore": False} for f in files]}
                )
            if "/commit/" in self.path:
                header, *added = (json.loads(line)["value"] for line in body.splitlines())
                stored.update(stored.before_a_commit or {})
                if header.get("parentCommit", stored.commit) != stored.commit:
                    return self.answer({"error": "A commit has happened since."}, 412)
                stored.update({file["path"]: base64.b64decode(file["content"]) for file in added})
            self.answer(
                {"url": f"{url}/me/mine", "commitUrl": f"{url}/me/mine/commit/{COMMIT}", "commitOid": COMMIT}
            )

        def do_GET(self):
            if self.path.startswith("/api/models/me/mine"):
                files = [{"rfilename": name} for name in stored]
                return self.answer(
                    {"id": "me/mine", "sha": stored.commit, "private": stored.private, "siblings": files}
                )
            if not self.path.startswith("/me/mine/"):
                return self.answer({}, 404, X_Error_Code="RepoNotFound")
            if (content := stored.get(self.path.rpartition("/")[2])) is None:
                return self.answer({}, 404, X_Error_Code="EntryNotFound")
            self.answer(content, X_Repo_Commit=stored.commit, ETag=hashlib.sha1(content).hexdigest())

        def do_HEAD(self):
            self.do_GET()

    with loopback(Handler, monkeypatch) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield stored


def test_a_pushed_policy_loads_and_scores_by_its_name(llarp, hub):
    llarp(*TRAIN, "run.total_steps=8")
    assert COMMIT in Policy.from_pretrained("run").push_to_hub("me/mine")
    assert (set(hub), hub["model.safetensors"]) == (
        {"README.md", "config.json", "model.safetensors"},
        weights(Path("run")),
    )
    assert same(Policy.from_pretrained("me/mine"), "run/policy/model.safetensors")
    assert llarp(*EVAL, "policy=me/mine")[0] == 0
    assert llarp(*TRAIN, "run.start_from=me/mine", "run.dir=more", "run.total_steps=1")[0] == 0
    code, printed = llarp(*EVAL, "policy=me/other")
    assert (code, "no such policy" in printed) == (2, True)
    assert "there is no folder 'run/typo'" in llarp(*EVAL, "policy=run/typo")[1]

    saved_llama(Path("model"), ["?", "the", "to"])
    llarp(*TRAIN, "run.total_steps=1", "run.dir=local", "policy.language=model")
    with pytest.raises(InputError, match="on this machine only"):
        Policy.from_pretrained("local").push_to_hub("me/mine")


@pytest.mark.parametrize(("private", "is_private"), [(None, True), (True, True), (False, False)])
def test_a_new_repository_is_public_only_if_asked_and_one_of_the_other_kind_gets_nothing(
    policy, hub, private, is_private
):
    policy.push_to_hub("me/mine", private=private)
    assert hub.private is is_private
    hub.clear()
    with pytest.raises(InputError, match=f"exists and is {'private' if is_private else 'public'}"):
        policy.push_to_hub("me/mine", private=not is_private)
    assert hub == {}
    policy.push_to_hub("me/mine")
    assert (len(hub), hub.private) == (3, is_private)


def test_a_push_has_the_names_of_files_and_none_of_their_folders(policy, hub):
    Path("secret/mazes").mkdir(parents=True)
    keywords = {
        "maze": ("/home/secret/a secret_b/maze.txt", "maze.txt"),
        "more": (["~/secret/b", "../secret/c", "secret/mazes"], ["b", "c", "mazes"]),
        "windows": ({"map": r"C:\Users\secret x\map.bin"}, {"map": "map.bin"}),
        "flags": ("--data=/mnt/secret/d --fast", "--data=d --fast"),
        "elsewhere": ("gone/secret/e.json", "e.json"),
        "game": ("ALE/Pong-v5", "ALE/Pong-v5"),
        "rules": ("https://example.org/a/b.txt", "https://example.org/a/b.txt"),
    }
    given = {key: value for key, (value, _) in keywords.items()}
    train_on(policy, 200, 0.5, episodes="gone/secret/split", tasks="/secret/t.yaml", env_kwargs=given)
    stages = [{"step": 0, "algorithm_settings": given}, {"step": 8, "algorithm_settings": given}]
    policy.history[0] |= {"episodes_file": "/home/my secret/split", "settings": stages}
    policy.history[0]["public_env_kwargs"] = list(given)
    policy.scores["notes"] = [f"With {key}={value}." for key, value in given.items()]
    policy.save_pretrained("mine")
    edit(CARD, "## Terms", "Logs: `/scratch/secret/log.txt`.\n\n## Terms")
    before = {file: file.read_bytes() for file in Path("mine").iterdir()}

    policy.push_to_hub("me/mine")
    assert [name for name, content in hub.items() if b"secret" in content] == []
    [run] = json.loads(hub["config.json"])["history"]
    assert (run["episodes"], run["tasks"]) == ("split", "t.yaml")
    assert run["env_kwargs"] == {key: public for key, (_, public) in keywords.items()}
    assert b"With maze=maze.txt." in hub["README.md"]
    assert policy.history[0]["env_kwargs"]["maze"].startswith("/home/secret")
    assert {file: file.read_bytes() for file in before} == before


def test_a_push_withholds_the_keywords_that_an_earlier_release_saved(policy, hub):
    config = json.loads(Path("mine/config.json").read_text())
    config["history"][0] |= {"env": "Remote-v0", "env_kwargs": {"api_key": "made_up", "size": 3}}
    config["scores"]["notes"] = ["With api_key=made_up, size=3."]
    Path("mine/config.json").write_text(json.dumps(config))
    CARD.write_text(model_card.card(config))
    Policy.from_pretrained("mine").push_to_hub("me/mine")
    assert [name for name, content in hub.items() if b"made" in content] == []
    assert b"key=(withheld), size=3." in hub["README.md"]


def test_a_path_in_the_settings_is_refused_since_the_policy_would_change_without_it(policy, hub):
    policy.settings.extension_settings = {"hints": {"file": "/home/ada/hints"}}
    with pytest.raises(InputError, match=r"policy\.extension_settings\.hints\.file has a path"):
        policy.push_to_hub("me/mine")
    assert hub.private is None
    policy.settings.extension_settings = None
    policy.settings.prompt = "<s>[INST] /no_think Pick and/or place: {instruction} [/INST]</s>"
    policy.push_to_hub("me/mine")
    assert json.loads(hub["config.json"])["settings"]["prompt"] == policy.settings.prompt


@pytest.mark.parametrize(
    "theirs",
    [
        {"config.json": b'{"model_type": "llama"}', "model.safetensors": b"theirs"},
        {"config.json": b"no JSON"},
        {"model.safetensors": b"theirs"},
    ],
)
def test_a_push_does_not_replace_another_kind_of_model(policy, hub, theirs):
    hub.update(theirs)
    with pytest.raises(InputError, match="not a policy"):
        policy.push_to_hub("me/mine")
    assert hub == theirs


def test_a_push_does_not_replace_what_is_committed_meanwhile(policy, hub):
    hub.before_a_commit = {"README.md": b"Theirs."}
    with pytest.raises(InputError, match="meanwhile"):
        policy.push_to_hub("me/mine")
    assert hub == {"README.md": b"Theirs."}


def test_a_push_leaves_someone_elses_card(policy, hub):
    hub["README.md"] = b"Theirs.\r\n"
    policy.push_to_hub("me/mine")
    assert (hub["README.md"], len(hub)) == (b"Theirs.\r\n", 3)


def test_the_card_on_the_hub_follows_the_weights_until_it_is_edited_there(policy, hub):
    policy.push_to_hub("me/mine")
    train_on(policy, 200, 0.75, episodes="/home/ada/mine.jsonl")
    policy.push_to_hub("me/mine")
    assert b"75%" in hub["README.md"]
    train_on(policy, 300, 0.5)
    policy.push_to_hub("me/mine")
    assert b"75%" not in hub["README.md"]
    hub["README.md"] = edited = hub["README.md"] + b"\nCite us.\n"
    train_on(policy, 400, 0.25)
    policy.push_to_hub("me/mine")
    assert (hub["README.md"], json.loads(hub["config.json"])["history"][0]["steps"]) == (edited, 400)


def test_a_push_says_how_to_send_a_card_that_was_edited_here(policy, hub, caplog):
    generated = CARD.read_bytes()
    edit(CARD, "library_name", "license: mit\nlibrary_name")
    Policy.from_pretrained("mine").push_to_hub("me/mine")
    assert hub["README.md"] == generated
    assert "hf upload me/mine mine/README.md README.md" in caplog.text
