"""The state that is saved: a language model and its AdamW moments after real training steps."""

import mmap
import os
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from safetensors.torch import save_file

State = dict[str, torch.Tensor]

TINY_MODEL = "tiny"
TOKENS_PER_STEP = 256
LORA_RANK = 8
TENSOR_ALIGNMENT = 64  # as torch's own allocator


def cached_state_path(cache: Path, model_name: str, steps: int, lora: bool) -> Path:
    kind = "-lora" if lora else ""
    return cache / f"{model_name.replace('/', '--')}{kind}-{steps}-steps.safetensors"


def model_and_tokens(model_name: str) -> tuple[Any, torch.Tensor]:
    """The text is the Python language reference, which comes with the interpreter."""
    import transformers

    hub: Any = transformers
    hub.logging.set_verbosity_error()
    hub.logging.disable_progress_bar()
    text = "\n".join(topics.values())
    if model_name == TINY_MODEL:
        config = hub.GPT2Config(vocab_size=256, n_positions=256, n_embd=128, n_layer=2, n_head=2)
        return hub.GPT2LMHeadModel(config), torch.tensor(list(text.encode()))
    model = hub.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    return model, torch.tensor(hub.AutoTokenizer.from_pretrained(model_name)(text).input_ids)


def flat_state(model: Any, optimizer: torch.optim.Optimizer) -> State:
    """The live tensors. Tied weights appear once."""
    state = {f"model.{name}": value.detach() for name, value in model.named_parameters()}
    for name, parameter in model.named_parameters():
        moments = optimizer.state.get(parameter, {})
        state |= {f"optimizer.{name}.{key}": value for key, value in moments.items()}
    return state


def _with_lora(model: Any) -> Any:
    import peft

    config = peft.LoraConfig(r=LORA_RANK, target_modules="all-linear")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        return peft.get_peft_model(model, config)


def train(model_name: str, steps: int, lora: bool, path: Path) -> None:
    """Fine-tunes the model and stores its state at `path`."""
    torch.manual_seed(0)
    model, tokens = model_and_tokens(model_name)
    model = (_with_lora(model) if lora else model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(steps):
        start = int(torch.randint(len(tokens) - TOKENS_PER_STEP, ()))
        batch = tokens[None, start : start + TOKENS_PER_STEP]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    save_file(flat_state(model, optimizer), partial)
    partial.rename(path)


def bf16_weights(state: State) -> State:
    return {name: each.bfloat16() for name, each in state.items() if name.startswith("model.")}


def tenth_of(state: State) -> State:
    """As many tensors, each cut to its first tenth."""
    return {name: each.view(-1)[: -(-each.numel() // 10)] for name, each in state.items()}


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    bits = {2: torch.int16, 4: torch.int32}[one.element_size()]
    return torch.equal(one.view(bits), other.view(bits))


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


@dataclass(frozen=True)
class Layout:
    """Where the live tensors lie in a memory file that every contender's process maps."""

    path: str
    size_bytes: int
    tensors: dict[str, tuple[int, torch.dtype, torch.Size]]

    def map(self) -> tuple[mmap.mmap, State]:
        """Each tensor has a storage of its own, as in a model, and every page is faulted in."""
        with open(self.path, "r+b") as file:
            memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
        state = {
            name: torch.frombuffer(memory, dtype=dtype, count=shape.numel(), offset=at).view(shape)
            for name, (at, dtype, shape) in self.tensors.items()
        }
        return memory, state


class LiveState:
    """The one copy of the state, so that all contenders read and fill the very same pages."""

    def __init__(self, trained: State, frozen: Collection[str] = ()) -> None:
        self._trained = trained
        self._frozen = frozen
        self._factor = 1.0
        coarse = any(tensor.dtype == torch.bfloat16 for tensor in trained.values())
        self._decay = 0.99 if coarse else 0.999  # bfloat16 would round the smaller change away
        tensors, end = {}, 0
        for name, tensor in self._trained.items():
            tensors[name] = (end, tensor.dtype, tensor.shape)
            end = _round_up(end + tensor.nbytes, TENSOR_ALIGNMENT)
        size_bytes = _round_up(end, mmap.PAGESIZE)
        self._descriptor = descriptor = os.memfd_create("bench-state")
        os.ftruncate(descriptor, size_bytes)
        self.layout = Layout(f"/proc/{os.getpid()}/fd/{descriptor}", size_bytes, tensors)
        self.raw_bytes = sum(tensor.nbytes for tensor in self._trained.values())
        self._memory, self._live = self.layout.map()

    def close(self) -> None:
        os.close(self._descriptor)

    def _factor_of(self, name: str) -> float:
        return 1.0 if name in self._frozen else self._factor

    def advance(self) -> None:
        """Stands in for training: every value but zero moves a little, and keeps its statistics."""
        self._factor *= self._decay
        for name, tensor in self._live.items():
            torch.mul(self._trained[name], self._factor_of(name), out=tensor)

    def scramble(self) -> None:
        for tensor in self._live.values():
            tensor.fill_(float("nan"))

    def wrong_tensors(self) -> list[str]:
        """The names of those that are not, bit for bit, as `advance` last left them."""
        return [name for name in self._live if not self._is_intact(name)]

    def _is_intact(self, name: str) -> bool:
        piece = 1 << 20  # keeps the temporary in the cache
        pairs = zip(
            self._trained[name].view(-1).split(piece),  # type: ignore[no-untyped-call]
            self._live[name].view(-1).split(piece),  # type: ignore[no-untyped-call]
            strict=True,
        )
        return all(same_bits(trained * self._factor_of(name), live) for trained, live in pairs)
