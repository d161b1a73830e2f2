"""Pushes to the hub, loggers' uploads and hyperparameter searches."""

import contextlib
import inspect
import os
import shutil
import signal
import socket
import threading
from types import SimpleNamespace

import huggingface_hub
import pytest
import transformers
from python_support import assert_same, how_runs_ended
from transformers.integrations import integration_utils

import ckptd
from ckptd.adapters.transformers import Trainer, _compat

from frameworks.transformers.mock_hub import MockHub
from frameworks.transformers.transformers_training import (
    DATA,
    At,
    arguments,
    build,
    build_model,
    build_tokenizer,
    format_options,
    train,
    weights,
)
from frameworks.travelling import names

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

PUSHES = {"push_to_hub": True, "hub_model_id": "me/model", "hub_token": "hf_dummy"}


@pytest.fixture
def hub(monkeypatch):
    mock, look_up = MockHub(), socket.getaddrinfo

    def only_the_mock(host, port, *args, **kwargs):
        assert (host, port) == mock.server_address, "only the mock may be reached"
        return look_up(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_mock)
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", mock.url)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True, raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", mock.url)
    monkeypatch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)
    yield mock
    mock.may_commit.set()
    mock.shutdown()
    mock.server_close()


def test_the_hub_gets_the_model_and_a_checkpoint_that_resumes(run, hub, each_format):
    args = arguments(run, max_steps=4, save_steps=3, hub_strategy="checkpoint", **PUSHES)
    options = {"processing_class": build_tokenizer(), "ckptd_options": format_options()}
    trainer = Trainer(build_model(), args, train_dataset=DATA, **options)
    trainer.add_callback(At("on_step_end", 4, lambda c: setattr(c, "should_save", False)))
    trainer.train()
    (run / "notes.txt").write_text("mine")
    first = hub.download(run.parent / "first")
    trainer.push_to_hub()
    last = hub.download(run.parent / "last")

    assert [message for message, _ in hub.commits] == [
        "Training in progress, step 3",
        "Training in progress, step 3, checkpoint",
        "End of training",
    ]
    assert {path.name for path in last.iterdir() if path.is_dir()} == {"last-checkpoint"}
    assert (last / "notes.txt").is_file()
    assert not list(last.glob(".*"))
    assert len(transformers.AutoTokenizer.from_pretrained(first)) == 37
    halfway = train(run.parent / "half", stock=True, max_steps=4, stop=3, save_strategy="no")
    for folder, expected in ((first, halfway), (last, trainer)):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert_same(dict(loaded.state_dict()), weights(expected))
    options = {"stock": each_format == "stock", "max_steps": 4, "save_strategy": "no"}
    resumed = train(run.parent / "new", resume=str(first / "last-checkpoint"), **options)
    assert_same(weights(resumed), weights(trainer))


@pytest.mark.parametrize("always", [False, True])
def test_training_goes_on_during_a_push_and_rotation_waits_for_it(run, hub, always):
    options = {"hub_strategy": "all_checkpoints", "hub_always_push": always, **PUSHES}
    trainer, seen = build(run, max_steps=3, save_total_limit=1, **options), []

    def let_through(_):
        trainer.checkpointer.wait()
        seen.append((names(run) >= {"checkpoint-1"}, len(hub.commits)))
        hub.may_commit.set()

    hub.may_commit.clear()
    trainer.add_callback(At("on_step_end", 2, lambda _: hub.is_reached.wait(60)))
    trainer.add_callback(At("on_save", 3, let_through))
    trainer.train()
    assert (seen, ckptd.steps(run)) == ([(True, 0)], [3])
    pushed = hub.download(run.parent / "pushed").glob("checkpoint-*")
    assert (
        sorted(ckptd.steps(ckptd.verify(path))[0] for path in pushed) == [1, 2, 3][: 1 + 2 * always]
    )


def test_a_refused_push_is_warned_of(run, hub):
    hub.is_refusing = True
    with pytest.warns(ckptd.CheckpointWarning, match="(?s)step 1 was not pushed.*the mock refuses"):
        train(run, max_steps=1, **PUSHES)
    assert ckptd.steps(run) == [1]


def mlflow_callback(store, threads):
    """MLflow is not installed, so its callback gets a client that copies into a folder."""

    def log_model(name, artifacts, **_):
        threads.add(threading.current_thread())
        shutil.copytree(artifacts["model_path"], store / name)

    class Uploads(transformers.TrainerCallback):
        on_save = integration_utils.MLflowCallback.on_save
        _initialized = _log_artifacts = True
        _ml_flow = SimpleNamespace(pyfunc=SimpleNamespace(log_model=log_model, PythonModel=dict))

    return type("MLflowCallback", (Uploads,), {})()


def test_a_logger_uploads_each_checkpoint_and_training_does_not_wait_for_the_disk(run, each_format):
    trainer = build(run, max_steps=4, save_total_limit=1)
    store, threads, seen = run.parent / "store", set(), []

    def send(number):
        return lambda _: os.kill(trainer.checkpointer.stats.daemon_pid, number)

    trainer.add_callback(mlflow_callback(store, threads))
    trainer.add_callback(At("on_step_end", 1, send(signal.SIGSTOP)))
    trainer.add_callback(At("on_step_end", 2, lambda _: seen.append(store.exists())))
    trainer.add_callback(At("on_step_end", 2, send(signal.SIGCONT)))
    trainer.train()
    assert (seen, threads, ckptd.steps(run)) == ([False], {threading.current_thread()}, [4])
    for step in (1, 2, 3, 4):
        assert ckptd.steps(ckptd.verify(store / f"checkpoint-{step}")) == [step]


@pytest.mark.parametrize("name", _compat.UPLOADERS)
def test_each_integration_that_uploads_finds_the_folder(run, name):
    """The services' clients are not installed, so a stand-in has the real attribute."""
    attribute, uploading, may_come_later = _compat.UPLOADERS[name]
    assert f"self.{attribute} =" in inspect.getsource(getattr(integration_utils, name))
    seen = []

    def on_save(self, args, state, control, **_):
        seen.append(ckptd.steps(ckptd.verify(run / f"checkpoint-{state.global_step}")))

    on_save.__module__ = integration_utils.__name__
    members = {attribute: uploading[0], "on_save": on_save}
    callback = type(name, (transformers.TrainerCallback,), members)()
    waits = pytest.warns(ckptd.CheckpointWarning, match=f"{name}.on_save may use")
    with contextlib.nullcontext() if may_come_later else waits:
        train(run, callback, max_steps=2)
    assert seen == [[1], [2]]


def test_a_callback_may_ask_to_be_called_later(run):
    seen = []

    class Later(transformers.TrainerCallback):
        needs_checkpoint = "later"

        def on_save(self, args, state, control, **_):
            seen.append(ckptd.steps(run / f"checkpoint-{state.global_step}"))

    with pytest.raises(ZeroDivisionError):
        train(run, Later, At("on_step_end", 3, lambda _: 1 / 0))
    assert seen == [[1], [2]]
    Later.needs_checkpoint = "soon"
    with pytest.raises(ckptd.InvalidError, match=r"Later\.needs_checkpoint must be"):
        train(run, Later, resume=True)


def test_a_search_keeps_what_the_stock_one_keeps(run, socket_path):
    optuna = pytest.importorskip("optuna")

    class PrunesTheLast(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return trial.number == 2 and trial.last_step == 3

    def search(kind, directory):
        evaluation = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
        args = arguments(directory, max_steps=3, save_total_limit=2, **evaluation)
        data = {"train_dataset": DATA, "eval_dataset": DATA[:2]}
        best = kind(args=args, model_init=lambda: build_model(), **data).hyperparameter_search(
            lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-3, 1e-1)},
            n_trials=3,
            backend="optuna",
            sampler=optuna.samplers.RandomSampler(0),
            pruner=PrunesTheLast(),
        )
        return best, sorted(str(path.relative_to(directory)) for path in directory.glob("*/check*"))

    best, folders = search(Trainer, run)
    assert (best, folders) == search(transformers.Trainer, run.parent / "stock")
    assert ckptd.steps(run / "run-2") == [1, 2]
    assert set(how_runs_ended(socket_path)) == {"closed"}
