"""Other tools' checkpoints where ours is expected, and conversion from and to torch.save."""

import argparse
import dataclasses
import os
import resource
import signal

import pytest
import torch
from cli_support import ckptctl, ckptctl_json
from safetensors.torch import save_file

import ckptd

pytestmark = pytest.mark.usefixtures("daemon")

WEIGHTS = {"w": torch.ones(2)}
LIGHTNING = {"epoch": 1, "global_step": 4, "pytorch-lightning_version": "2", "state_dict": WEIGHTS}
MODEL = "config.json model.safetensors"
TRAINER = f"{MODEL} training_args.bin trainer_state.json"


def folder_with(names):
    def make(path):
        for name in names.split():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith((".ckpt", ".pt")):
                torch.save(LIGHTNING if name.endswith(".ckpt") else WEIGHTS, path / name)
            else:
                (path / name).touch()

    return make


@pytest.mark.parametrize(
    ("name", "make", "what", "remedy"),
    [
        ("x", lambda p: save_file(WEIGHTS, p), "safetensors file", "ckptctl import"),
        ("x", lambda p: torch.save(WEIGHTS, p), "torch.save file", "from_torch"),
        (
            "x",
            lambda p: torch.save(WEIGHTS, p, _use_new_zipfile_serialization=False),
            "torch.save file",
            "from_torch",
        ),
        ("x", lambda p: torch.save(LIGHTNING, p), "Lightning", "ckpt_path"),
        ("x", folder_with(MODEL), "Hugging Face", "ckptctl import"),
        ("x", folder_with("pytorch_model.bin"), "Hugging Face", "from_torch"),
        ("x", folder_with(f"{TRAINER} rng_state_0.pth"), "Trainer", "resume_from_checkpoint"),
        ("checkpoint-5", folder_with(TRAINER), "Trainer", "resume_from_checkpoint"),
        ("x", folder_with("model.safetensors random_states_0.pkl"), "Accelerate", "load_state"),
        ("x", folder_with(".metadata __0_0.distcp"), "DCP", "dcp.load"),
        ("x", folder_with("mp_rank_00_model_states.pt"), "DeepSpeed", "load_checkpoint"),
        ("x", folder_with("latest global_step5/a.pt"), "DeepSpeed", "load_checkpoint"),
    ],
)
def test_a_stock_checkpoint_is_named_and_left_as_it_is(tmp_path, name, make, what, remedy):
    make(path := tmp_path / name)
    before = sorted(tmp_path.rglob("*"))
    for call in (ckptd.load, ckptd.steps, ckptd.Checkpointer):
        with pytest.raises(ckptd.UnsupportedError, match=f"{what}.*{remedy}"):
            call(path)
    commands = [["ls"], ["show"], ["verify"], ["prune"], ["diff", path], ["export", tmp_path / "o"]]
    for command, *rest in commands:
        assert what in ckptctl_json(command, path, *rest, status=1)["error"]["message"]
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("names", "mention"),
    [
        (TRAINER, "also a Hugging Face model"),
        ("checkpoint-9/scheduler.pt checkpoint-10/scheduler.pt", "checkpoint-10, .* Trainer"),
        ("last.ckpt", "last.ckpt, a Lightning"),
        ("model.pt optimizer.pt scheduler.pt", "scheduler.pt, a torch.save file"),
    ],
)
def test_a_folder_that_only_holds_some_is_a_run_that_speaks_of_them(tmp_path, names, mention):
    folder_with(names)(tmp_path)
    assert ckptd.steps(tmp_path) == []
    assert "does not read as it is" in ckptctl("ls", tmp_path)[1]
    with ckptd.Checkpointer(tmp_path) as checkpointer:
        with pytest.raises(ckptd.EmptyError, match=mention):
            ckptd.load(tmp_path)
        with pytest.warns(ckptd.CheckpointWarning, match=mention):
            assert checkpointer.restore(dict(WEIGHTS)) is None
        checkpointer.save(1, WEIGHTS)
    folder_with(f"{MODEL} random_states_0.pkl")(tmp_path)
    with ckptd.Checkpointer(tmp_path) as checkpointer:
        assert checkpointer.restore(dict(WEIGHTS)) == 1


def test_from_torch_and_back(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}
    torch.save(state, tmp_path / "a.pt")
    run, out = tmp_path / "run", tmp_path / "out" / "b.pt"
    out.parent.mkdir()
    ckptd.from_torch(tmp_path / "a.pt", run, 7)
    ckptd.to_torch(run, out)
    back = torch.load(out, weights_only=True)
    torch.testing.assert_close(back["model"], state["model"], rtol=0, atol=0)
    torch.testing.assert_close(back["optimizer"], state["optimizer"], rtol=0, atol=0)
    assert back["epoch"] == 3
    assert back["model"]["0.weight"].data_ptr() == back["model"]["1.weight"].data_ptr()

    with pytest.raises(ckptd.InvalidError, match="force=True"):
        ckptd.to_torch(run, out, key="model")
    ckptd.to_torch(run, out, 7, "model", force=True)
    with pytest.raises(ckptd.InvalidError, match="force=True"):
        ckptd.from_torch(out, run, 8)
    ckptd.from_torch(out, run, 8, "nets/student", force=True)
    torch.testing.assert_close(ckptd.load(run)["nets"]["student"], state["model"], rtol=0, atol=0)
    assert os.listdir(out.parent) == ["b.pt"]


def test_from_torch_runs_no_code_and_names_bad_files(tmp_path):
    file = tmp_path / "x"
    cases = [
        (lambda: None, ckptd.NotFoundError, "No such file"),
        (lambda: torch.save([argparse.Namespace()], file), ckptd.UnsupportedError, "Namespace"),
        (lambda: os.truncate(file, 100), ckptd.DamagedError, "cut short"),
        (lambda: save_file(WEIGHTS, file), ckptd.UnsupportedError, "ckptctl import"),
        (lambda: torch.save(torch.ones(1), file), ckptd.InvalidError, "pass a key"),
    ]
    for make, kind, complaint in cases:
        make()
        with pytest.raises(kind, match=complaint):
            ckptd.from_torch(file, tmp_path / "run", 1)
    assert not (tmp_path / "run").exists()


@dataclasses.dataclass
class Settings:
    rate: float


def test_to_torch_needs_no_ckptd_to_read_and_a_failure_keeps_the_old_file(tmp_path):
    run, out = tmp_path / "run", tmp_path / "x.pt"
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, {"settings": Settings(0.5)})
        checkpointer.save(2, {"args": argparse.Namespace(), "w": torch.ones(1 << 18)})
    ckptd.to_torch(run, out, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, limits[1]))
    try:
        with pytest.raises(ckptd.StorageError, match="File too large"):
            ckptd.to_torch(run, out, force=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(os.listdir(tmp_path)) == ["run", "x.pt"]
    assert torch.load(out, weights_only=True) == {"settings": {"rate": 0.5}}
    with pytest.warns(ckptd.CheckpointWarning, match="argparse.Namespace"):
        ckptd.to_torch(run, out, force=True)
