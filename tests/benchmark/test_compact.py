import dataclasses

import numpy as np
import pytest
from helpers import official_content, write_pickle

from language_rearrangement import InputError, evaluation_episodes, read_episodes
from language_rearrangement.episodes import compact, reading
from language_rearrangement.goals import Predicate

SOURCE = [
    dataclasses.replace(
        e, instruction=f"«{e.instruction}»\n!", recorded_subgoals=((Predicate("not_holding"),),)
    )
    for e in evaluation_episodes("train", 30)
]


def test_a_large_official_file_is_converted_once_and_reads_the_same(tmp_path, monkeypatch):
    path = write_pickle(tmp_path / "train.pickle", official_content(SOURCE))
    direct = read_episodes(path)
    monkeypatch.setattr(reading, "MAPPED_FROM_BYTES", 0)
    mapped = read_episodes(path)
    assert isinstance(mapped, compact.CompactEpisodes)
    assert [mapped.scene_of(index) for index in range(30)] == [episode.scene for episode in SOURCE]
    for one, other in zip(mapped, direct, strict=True):
        assert dataclasses.replace(one, objects=()) == dataclasses.replace(other, objects=())
        assert [placed[:3] for placed in one.objects] == [placed[:3] for placed in other.objects]
        assert np.allclose(*([placed.rotation for placed in e.objects] for e in (one, other)))

    with monkeypatch.context() as patch:
        patch.delattr(reading, "iterate_official")
        assert read_episodes(path)[-1] == mapped[-1]
    write_pickle(path, official_content(SOURCE[:2]))
    assert len(read_episodes(path)) == 2


def test_converted_episodes_train_and_evaluate(llarp):
    assert "spatial" in llarp("episodes", "count=2")[1]
    assert llarp("episodes", "splits=context", "count=5", "format=compact", "out=five")[0] == 0
    assert "100%" in llarp("eval", "policy=planner", "episodes=five", "gif_episodes=0")[1]
    assert llarp("train", "preset=smoke", "episodes=five", "run.total_steps=9", "run.eval_episodes=0")[0] == 0
    assert "is not empty" in llarp("episodes", "format=compact", "out=five")[1]


def test_a_failed_conversion_leaves_nothing(llarp, tmp_path):
    assert llarp("episodes", "splits=[train,contxt]", "format=compact", "out=x")[0] == 2
    assert not list(tmp_path.iterdir())


def test_a_compact_folder_that_was_cut_short_is_refused(tmp_path):
    compact.write_compact(SOURCE, tmp_path / "c")
    (tmp_path / "c/objects.bin").write_bytes(b"")
    with pytest.raises(InputError, match=r"objects\.bin is missing or cut short"):
        read_episodes(tmp_path / "c")
