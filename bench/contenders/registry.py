"""Who takes part. To add a way to save, derive from Contender and list it here."""

from bench.contenders import floors, optional, standard

CONTENDERS: dict[str, type[standard.Contender]] = {
    "ckptd": standard.Ckptd,
    "ckptd-overlap": standard.OverlappedCkptd,
    "torch.save": standard.TorchSave,
    "safetensors": standard.Safetensors,
    "dcp": standard.Dcp,
    "dcp-tuned": standard.TunedDcp,
    "torch-checkpointing": optional.TorchCheckpointing,
    "moonclip": optional.Moonclip,
    "copy-floor": floors.CopyFloor,
    "write-floor": floors.WriteFloor,
}

PEERS = [
    name
    for name, kind in CONTENDERS.items()
    if not kind.is_floor and not issubclass(kind, standard.Ckptd)
]


def why_absent(module: str | None) -> str | None:
    """None if the module can be used."""
    try:
        if module is not None:
            optional.import_peer(module)
    except ModuleNotFoundError as error:
        return f"{error}; it comes with the package's `bench` extra"
    except Exception as error:
        return f"importing it fails with {type(error).__name__}: {error}"
    return None
