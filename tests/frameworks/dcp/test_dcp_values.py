"""What DCP loads through ckptd's storage: subclasses, strides, moments and frozen weights."""

import dataclasses
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchao.optim
from python_support import assert_same
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import ckptd
from ckptd.adapters.dcp import Reader, Writer, close, wait

from frameworks.compared.differential_parts import Tagged

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(autouse=True)
def closed_runs(run):
    yield
    close()


def save(run, state, **options):
    dcp.save(state, storage_writer=Writer(run / "step-1"), **options)
    wait()


def load(run, state, **options):
    dcp.load(state, storage_reader=Reader(run / "step-1"), **options)
    return state


def test_a_state_dict_with_quantized_weights_is_filled_in_place(run):
    saved, live = models = [torch.nn.Linear(64, 64) for _ in range(2)]
    for model in models:
        quantize_(model, Int8WeightOnlyConfig())
    save(run, saved.state_dict())
    load(run, live.state_dict())
    assert_same(live(inputs := torch.randn(2, 64)), saved(inputs))


@pytest.mark.parametrize(
    "make",
    [lambda t: t.as_subclass(Tagged), torch.Tensor.to_sparse, torch.Tensor.t],
    ids=["subclass", "sparse", "transposed"],
)
def test_the_live_tensor_is_filled_and_not_swapped(run, make):
    saved, live = (make(torch.rand(3, 4) + 1) for _ in range(2))
    save(run, {"w": saved})
    assert load(run, {"w": live})["w"] is live
    assert torch.equal(live.to_dense(), saved.to_dense())


def train(model, optimizer, steps):
    with torch.compiler.set_stance("force_eager"):
        for step in steps:
            model(torch.arange(2048.0).add(step).sin().view(1, 32, 8, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize(
    ("memory_format", "kind", "options"),
    [
        (torch.channels_last, torch.optim.AdamW, {"fused": True}),
        (torch.contiguous_format, torchao.optim.AdamW8bit, {}),
        (torch.contiguous_format, torchao.optim.AdamW4bit, {}),
    ],
)
def test_a_new_optimizer_gets_its_moments(run, memory_format, kind, options):
    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Conv2d(32, 16, 3).to(memory_format=memory_format)
        return {"model": model, "optimizer": kind(model.parameters(), **options)}

    train(**(saved := build(1)), steps=(0, 1))
    save(run, saved)
    load(run, live := build(2))
    assert_same(train(**live, steps=(2, 3)), train(**saved, steps=(2, 3)))


def layers(base_seed, seed):
    torch.manual_seed(base_seed)
    base = torch.nn.Linear(3, 3).requires_grad_(False)
    torch.manual_seed(seed)
    return torch.nn.Sequential(base, torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))


def test_a_trainable_gets_what_was_frozen_later_and_refuses_another_base(run):
    state = {"model": ckptd.Trainable(saved := layers(0, 1))}
    save(run, state)
    saved[1].requires_grad_(False)
    save(run, state)
    (live := layers(0, 2))[1].requires_grad_(False)
    load(run, {"model": ckptd.Trainable(live)})
    assert_same(live.state_dict(), saved.state_dict())
    with pytest.raises(dcp.CheckpointException, match=r"model/0\.weight"):
        load(run, {"model": ckptd.Trainable(layers(1, 2))})


def test_an_object_below_the_top_level_is_loaded_in_place(run):
    saved, live = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    save(run, {"app": {"model": saved}})
    assert load(run, {"app": {"model": live}})["app"]["model"] is live
    assert_same(live.state_dict(), saved.state_dict())


def test_a_value_under_a_number_is_loaded_under_that_number(run):
    save(run, {"by_task": {8: [1, "x"]}})
    assert load(run, {"by_task": {8: [2, "y"]}}) == {"by_task": {8: [1, "x"]}}


def test_a_load_that_fails_leaves_the_callers_values(run):
    save(run, {"a": [1]})
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        load(run, state := {"a": [2], "b": (3,)})
    assert state == {"a": [2], "b": (3,)}


def test_a_planner_may_cut_a_tensor_into_several_shards(run):
    class Halves(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            plan = super().create_local_plan()
            (whole,), items = plan.items, []
            shard = dataclasses.replace(whole, type=dcp.planner.WriteItemType.SHARD)
            for start in (0, 2):
                chunk = dcp.ChunkStorageMetadata(torch.Size([start]), torch.Size([2]))
                index = dataclasses.replace(whole.index, offset=chunk.offsets)
                data = dataclasses.replace(whole.tensor_data, chunk=chunk)
                items.append(dataclasses.replace(shard, index=index, tensor_data=data))
            return dataclasses.replace(plan, items=items)

        def resolve_data(self, item):
            return self.state_dict["w"].narrow(0, item.index.offset[0], 2)

    save(run, saved := {"w": torch.arange(4.0)}, planner=Halves())
    assert_same(load(run, {"w": torch.zeros(4)}), saved)
    assert_same(ckptd.load(run), saved)


def test_a_planners_own_format_is_handed_back_only_if_it_is_trusted(run):
    class ToText(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return io.BytesIO(str(value).encode())

    class FromText(dcp.DefaultLoadPlanner):
        def load_bytes(self, item, value):
            self.original_state_dict[item.dest_index.fqn] = int(value.read())

    save(run, {"n": 17}, planner=ToText())
    with pytest.raises(dcp.CheckpointException, match="'n' is in a planner's own format"):
        load(run, {"n": 0}, planner=FromText())
    dcp.load(state := {"n": 0}, storage_reader=Reader(run, allow_pickle=True), planner=FromText())
    assert state == {"n": 17}


@pytest.mark.parametrize("kinds", [(dcp.FileSystemWriter, dcp.FileSystemReader), (Writer, Reader)])
def test_the_options_and_the_storage_meta_are_the_stock_storages(run, kinds):
    path, state = run / "step-1", {"w": torch.ones(2)}
    writer, reader = kinds[0](path, thread_count=2, overwrite=False), kinds[1](path)
    saved = dcp.save(state, storage_writer=writer).storage_meta
    with pytest.raises(dcp.CheckpointException, match="Checkpoint already exists"):
        dcp.save({"w": torch.zeros(2)}, storage_writer=kinds[0](path, overwrite=False))
    wait()
    read = reader.read_metadata().storage_meta
    assert (saved.checkpoint_id, saved.save_id) == (path, writer.save_id)
    assert (read.checkpoint_id, read.save_id, read.load_id) == (path, saved.save_id, reader.load_id)
    dcp.load(loaded := {"w": torch.zeros(2)}, storage_reader=reader)
    assert_same(loaded, state)
