"""A policy plays, resumes and trains further on the backbones that it was trained with, or is refused."""

import dataclasses
import hashlib
import json
import shutil
from pathlib import Path

import peft
import pytest
import timm
import torch
import transformers
from families import TOWER
from huggingface_hub import constants, hf_hub_download
from processes import SMOKE
from tiny import saved_llama, tiny_env, tiny_policy

from llarp import InputError, Policy, train
from llarp.config.installed import PolicySettings
from llarp.models.identity import Identity, identify

TRAIN = "train", *SMOKE, "policy.head=flat", "ppo.num_envs=1", "ppo.rollout_steps=2", "precision=fp32"
OLD = "a" * 40
NEW = "b" * 40


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Makes a commit the newest of a repository in an offline cache of the Hub, and returns its folder."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)

    def published(repository, commit):
        home = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        (home / "refs").mkdir(parents=True, exist_ok=True)
        (home / "refs/main").write_text(commit)
        (home / "snapshots" / commit).mkdir(parents=True)
        return home / "snapshots" / commit

    return published


def language_model(folder, commit):
    """Each commit has weights of its own, and numbers the words in its own way."""
    model, _ = saved_llama(folder, ["?", "the", "to"] if commit == OLD else ["?", "to", "the"])
    model.model.norm.weight.fill_(2 if commit == OLD else 3)
    model.save_pretrained(folder)
    return model


def is_old(policy):
    language = policy.language
    return language.model.norm.weight.eq(2).all() and language.tokeniser.encode("the to") == [1, 2]


def recorded(run):
    return json.loads(Path(run, "policy/config.json").read_text())["revisions"]


def test_a_new_commit_changes_nothing_for_playing_resuming_or_training_further(publish):
    old = publish("lab/tiny", OLD)
    language_model(old, OLD)
    words = *TRAIN, "policy.language=lab/tiny"
    given = dict(word.split("=", 1) for word in words[1:])
    train(given | {"run.total_steps": 2})
    language_model(publish("lab/tiny", NEW), NEW)

    assert is_old(Policy.from_pretrained("run"))
    shutil.rmtree("run/policy")
    assert is_old(train(given | {"run.total_steps": 4}).policy)
    further = given | {"run.total_steps": 2, "run.dir": "further", "run.start_from": "run"}
    assert is_old(train(further).policy)
    assert recorded("run") == recorded("further") == {"language": OLD}
    assert not is_old(tiny_policy(tiny_env(1), language="lab/tiny"))

    shutil.rmtree(old)
    with pytest.raises(InputError, match=f"at commit {OLD}"):
        Policy.from_pretrained("run")
    with pytest.raises(InputError, match=f"at commit {OLD}"):
        train(given | {"run.total_steps": 6})
    assert recorded("run") == {"language": OLD}


def test_a_policy_saves_the_commit_that_it_loaded_and_no_folder_stands_in_for_it(publish):
    language_model(publish("lab/tiny", OLD), OLD)
    policy = tiny_policy(tiny_env(1), language="lab/tiny")
    language_model(publish("lab/tiny", NEW), NEW)
    policy.save_pretrained("run/policy")
    assert recorded("run") == {"language": OLD}
    language_model(Path("lab/tiny"), NEW)
    with pytest.raises(InputError, match="local folder that has its name"):
        Policy.from_pretrained("run")


def test_a_policy_that_recorded_no_commit_does_not_gain_one_by_being_loaded(publish):
    language_model(publish("lab/tiny", NEW), NEW)
    tiny_policy(tiny_env(1), language="lab/tiny").save_pretrained("run/policy")
    config = Path("run/policy/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"revisions": {}}))
    Policy.from_pretrained("run").save_pretrained("copy/policy")
    assert recorded("copy") == {}


@pytest.mark.parametrize("names_a_revision", [False, True])
def test_an_adapter_keeps_the_commit_of_its_base_model(publish, names_a_revision):
    base = language_model(publish("lab/tiny", OLD), OLD)
    base.name_or_path = "lab/tiny"
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], revision=OLD if names_a_revision else None)
    peft.get_peft_model(base, lora).save_pretrained("lora", save_embedding_layers=False)
    if names_a_revision:
        language_model(publish("lab/tiny", "c" * 40), NEW)
    tiny_policy(tiny_env(1), language="lora").save_pretrained("run/policy")
    language_model(publish("lab/tiny", NEW), NEW)
    assert is_old(Policy.from_pretrained("run"))
    assert recorded("run") == {"language_base": OLD}


def timm_encoder(folder, seed):
    torch.manual_seed(seed)
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)


def transformers_encoder(folder, seed):
    torch.manual_seed(seed)
    transformers.ViTModel(transformers.ViTConfig(**TOWER)).save_pretrained(folder)
    transformers.ViTImageProcessor(image_mean=[seed / 2] * 3).save_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "repository", "save"),
    [
        ("test_resnet:stage0", "timm/test_resnet.r160_in1k", timm_encoder),
        ("hf-hub:lab/eyes", "lab/eyes", timm_encoder),
        ("lab/eyes", "lab/eyes", timm_encoder),
        ("lab/eyes", "lab/eyes", transformers_encoder),
    ],
)
def test_an_encoder_keeps_its_commit(publish, name, repository, save):
    save(publish(repository, OLD), seed=0)
    policy = tiny_policy(tiny_env(1), vision=name)
    policy.save_pretrained("run/policy")
    save(publish(repository, NEW), seed=1)
    frames = tiny_env(1).reset(seed=0)[0]["image"]
    then = policy.vision.encode(frames, [0])
    assert Policy.from_pretrained("run").vision.encode(frames, [0]).equal(then)
    assert not tiny_policy(tiny_env(1), vision=name).vision.encode(frames, [0]).equal(then)


def test_vc1_keeps_its_commit_and_has_none_if_it_comes_from_a_file(publish):
    for commit in (OLD, NEW):
        file = publish("facebook/vc1-base", commit) / "pytorch_model.bin"
        file.write_text(commit)
    settings = PolicySettings(language="random:tiny", vision="vc1-base")
    assert identify(settings).revisions == {"vision": NEW}
    assert identify(settings, Identity({}, {"vision": OLD})).revisions == {"vision": OLD}
    assert identify(dataclasses.replace(settings, vision_file=str(file))).revisions == {}


def test_a_local_backbone_counts_by_what_its_files_hold(llarp):
    language_model(Path("x"), OLD)
    Path("x/optimizer.pt").write_text("Of the model's own training.")
    assert llarp(*TRAIN, "policy.language=x", "run.total_steps=2")[0] == 0
    Path("x/README.md").touch()
    Path("x/optimizer.pt").unlink()
    assert llarp(*TRAIN, "policy.language=./x", "run.total_steps=4")[0] == 0

    language_model(Path("x"), NEW)
    for words, message in (
        ((*TRAIN, "policy.language=./x", "run.total_steps=6"), "holds has changed"),
        ((*TRAIN, "run.start_from=run", "run.dir=further"), "have changed since"),
        (("eval", "policy=run"), "have changed since"),
    ):
        code, printed = llarp(*words)
        assert (code, message in printed) == (2, True), printed
    language_model(Path("x"), OLD)
    assert is_old(Policy.from_pretrained("run"))
    Path("x/special_tokens_map.json").write_text('{"bos_token": "to"}')
    with pytest.raises(InputError, match="have changed since"):
        Policy.from_pretrained("run")


def test_an_older_policy_keeps_the_digest_of_its_time(tmp_path):
    for name in ("config.json", "model.safetensors", "optimizer.pt", "vocab.txt"):
        (tmp_path / name).write_text(name)
    files = b"config.json", b"model.safetensors", b"optimizer.pt"
    expected = hashlib.sha256(b"".join(hashlib.sha256(file).digest() for file in files)).hexdigest()
    settings = PolicySettings(language=str(tmp_path), vision="random:test_vit", preprocessing="legacy")
    assert identify(settings).digests == {"policy.language": expected}


@pytest.mark.slow
def test_a_real_backbones_commit_is_recorded_and_one_that_the_hub_lacks_is_refused(llarp):
    llarp(*TRAIN, "run.total_steps=1", "policy.vision=resnet18.a1_in1k:stage0")
    revision = Path(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")).parent.name
    assert revision in Path("run/policy/README.md").read_text()
    config = Path("run/policy/config.json")
    config.write_text(config.read_text().replace(revision, OLD))
    with pytest.raises(InputError, match=f"at commit {OLD}"):
        Policy.from_pretrained("run")
