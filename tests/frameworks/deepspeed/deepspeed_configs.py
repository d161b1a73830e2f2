"""The DeepSpeed configurations that are tested, by name."""

import itertools

MOMENTS = ("exp_avg", "exp_avg_sq")
SCALED = "zero3-loss-scaler"  # is given the dynamic scaler of fp16, which few CPUs can run

_PRECISIONS = {"fp32": {}, "bf16": {"bf16": {"enabled": True}}}
_WARMUP = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 10}}
_STAGES = {
    0: {},
    1: {},
    # Without the padding, DeepSpeed's own gathering overlooks the reordering.
    2: {"round_robin_gradients": True, "parameter_alignment": True},
    3: {"sub_group_size": 100, "stage3_param_persistence_threshold": 7},
}
_OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def _config(stage, precision, zero=None, **more):
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 1.0,
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, **buckets, **_STAGES[stage], **(zero or {})},
        **_PRECISIONS[precision],
        **({"scheduler": _WARMUP} if precision == "bf16" else {}),
        **more,
    }


CONFIGS = {
    f"zero{stage}-{precision}{suffix}": _config(stage, precision, zero)
    for stage, precision, (suffix, zero) in itertools.product(
        (1, 2, 3), ("fp32", "bf16"), (("", {}), ("-offload", _OFFLOAD))
    )
} | {
    "zero0-fp32": _config(0, "fp32"),
    "zero0-bf16": _config(0, "bf16"),
    "zero1-bf16-fp32-gradients": _config(1, "bf16", data_types={"grad_accum_dtype": "fp32"}),
    "zero2-accumulating": _config(2, "fp32", gradient_accumulation_steps=2),
    "zero3-bf16-offload-all": _config(3, "bf16", _OFFLOAD | {"offload_param": {"device": "cpu"}}),
    SCALED: _config(3, "fp32"),
}

CPU_ADAM = "cpu-adam"  # zero3-bf16-offload, with the optimizer that DeepSpeed has to compile
KILLED = "zero3-fp32"
# What two ranks saved, and the engine that takes it on another number of ranks.
RESHARDED = [
    *((name, name) for name in ("zero3-fp32", "zero3-bf16", "zero2-bf16", "zero1-fp32")),
    ("zero3-bf16", "zero1-bf16-offload"),
    ("zero2-fp32", "zero3-fp32"),
    ("zero0-bf16", "zero3-bf16"),
    ("zero3-fp32", "zero0-fp32"),
]
