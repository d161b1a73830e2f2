"""Users edit the config in a checkpoint's folder, as they do in a stock one."""

import json

import pytest
from python_support import assert_same

import ckptd

from frameworks.transformers.transformers_training import build, weights

pytestmark = pytest.mark.usefixtures("fresh_accelerate", "each_format")


def test_a_checkpoint_with_an_edited_config_is_resumed_from_and_rotated(run):
    options = {"max_steps": 4, "save_total_limit": 2}
    build(run, stop=2, **options).train()
    [config] = run.glob("checkpoint-2/config*.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_cache": True}))
    resumed = build(run, **options)
    with pytest.warns(ckptd.CheckpointWarning, match=f"checkpoint-2/{config.name} has changed"):
        resumed.train(True)
    assert resumed.began == 2
    assert [each.step for each in ckptd.checkpoints(run)] == [3, 4]
    unbroken = build(run.with_name("unbroken"), stock=True, max_steps=4, save_strategy="no")
    unbroken.train()
    assert_same(weights(resumed), weights(unbroken))
