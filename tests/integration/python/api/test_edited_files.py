"""A config, tokenizer or card that was edited by hand is no damage. Any other change is."""

import pytest
import torch
from packs_support import assert_holds, ckptctl, folder_of, save, state_at, steps

import ckptd

EDITED = b'{"max_position_embeddings": 8192}'


@pytest.mark.parametrize(
    "name",
    ["config.json", "config@model.json", "adapter_config.json", "tokenizer.json", "README.md"],
)
def test_an_edit_is_named_and_the_tensors_restore(run, name):
    with ckptd.Checkpointer(run, keep_last=2) as ckpt:
        save(ckpt, 1, 2, files={name: "{}"})
        (folder_of(run, 2) / name).write_bytes(EDITED)
        with pytest.warns(ckptd.CheckpointWarning, match=f"step-2/{name} has changed"):
            assert ckpt.restore(state_at(0)) == 2
        with pytest.warns(ckptd.CheckpointWarning, match=name):
            assert_holds(run, 2)
        with pytest.warns(ckptd.CheckpointWarning, match=name):
            assert ckptd.load_files(run) == {name: EDITED}
        assert f"{name} has changed" in ckptctl("verify", "--repair", run)
        assert (folder_of(run, 2) / name).read_bytes() == EDITED
        save(ckpt, 3)
    assert steps(run) == [2, 3]
    assert not (run / ".damage").exists()


def test_an_export_has_the_edit(run, ckpt):
    ckpt.save(1, {"model": torch.nn.Linear(2, 2)}, files={"config.json": "{}"}).wait()
    (folder_of(run, 1) / "config.json").write_bytes(EDITED)
    assert "config.json has changed" in ckptctl("export", run, run.with_name("out"))
    assert (run.with_name("out") / "config.json").read_bytes() == EDITED


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("trainer_state.json", b"[]"),
        ("config.pkl", b"[]"),
        ("config.json", b""),
        ("vocab.txt", None),
    ],
)
def test_any_other_mismatch_is_damage(run, ckpt, name, contents):
    save(ckpt, 1, files={name: "{}"})
    path = folder_of(run, 1) / name
    path.unlink() if contents is None else path.write_bytes(contents)
    with pytest.raises(ckptd.DamagedError, match=name):
        ckptd.load(run)
