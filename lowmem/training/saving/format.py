"""The saved form of a run. These keys are a released format, whatever lowmem's classes call the same things.

A save is a folder. It holds a `Manifest`, safetensors files for the model, the loss and the optimizer, and a
`SavedRun` that `torch.save` wrote.
"""

from typing import Any, NotRequired, TypedDict

import torch

VERSION = 2

# The names that safetensors gives to dtypes.
DTYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.bool: "BOOL"},
    **{torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64"},
}
# The metadata lists the shapes of packed values under this key, and their entries' names start with it.
PACKED = "lowmem.packed"
# The metadata of a file from `trainable_only=True` lists the names that were left out under this key.
LEFT_OUT = "lowmem.left_out"


class ListedFile(TypedDict):
    """One file of a save, with what proves it whole."""

    name: str
    bytes: int
    crc32: int


class Manifest(TypedDict):
    """The JSON file that lists a save's other files. `run`, `step` and `epoch` are as in `SavedRun`."""

    format: str  # It is always "lowmem-run".
    version: int
    run: str
    step: int
    epoch: int
    # The keys are "weights", "optimizer" and "state".
    # There may also be "loss", "frozen-weights-K" and "frozen-loss-K".
    files: dict[str, ListedFile]


class SavedHistory(TypedDict):
    """The losses and figures that a run has logged."""

    losses: torch.Tensor  # The shape is (updates,), in float64.
    epochs: list[dict[str, float]]
    epoch_ends: list[int]  # How many updates had been made when each epoch ended.
    sums: dict[str, list[float]]  # Each figure's sum and its count of samples, in the unfinished epoch.


class SavedPosition(TypedDict):
    """A position in the training data. Batches are counted over all processes."""

    used: int
    total: int | None  # It is None for data without a length.
    divided: bool  # Whether each process holds data of its own.
    ended: bool  # Whether the epoch was seen to have no further batch.
    live_workers: bool  # Whether the loader's persistent workers were running before its next shuffle.
    epoch_start: dict[str, Any] | None  # The random generators, as they were before this epoch's shuffle.
    generators: dict[str, Any]  # The data's own random generators, as they are now.


class SavedSettings(TypedDict):
    """What both a script and its run may change."""

    rates: list[tuple[float, float]]  # Each parameter group's "lr" and "initial_lr", or 0 if it has none.
    trainable: str  # Each parameter's `requires_grad`, as "0" or "1".
    training: str  # Each module's mode, in the same way.


class SavedCall(TypedDict):
    """One call of `fit`. The fields from `end` on are only set as it ends."""

    limits: tuple[int | None, int | None]  # Its `epochs` and `max_steps`.
    last_epoch: int | None  # Where it ends, if it has neither.
    start: SavedSettings
    end: SavedSettings
    epoch: int
    step: int
    random: dict[str, Any]  # The data's generators too. It is empty for all but the latest calls.


class SavedProcess(TypedDict):
    """The state that differs between processes."""

    random: dict[str, Any]  # The global random generators, and the model's own.
    data: SavedPosition | None  # It is None before the first `fit`.
    calls: NotRequired[list[SavedCall]]
    settings: NotRequired[SavedSettings]


class SavedChoice(TypedDict):
    """The strategies that a plan adds, in version 1. An empty string or False adds none."""

    recompute: str  # It may be "blocks", "sequential" or "tiles".
    pack: str  # It may be "compress", "round" or "offload", and applies to activations.
    chunk: bool  # It adds ChunkedLoss.
    precision: str  # It may be "autocast" or "half".
    blocks: int  # How many of the first blocks are recomputed. 0 is all of them.
    piece: int  # The size of a micro-batch. 0 is the whole batch.
    in_backward: bool  # It adds StepInBackward.
    state: str  # It may be "offload" or "quantize", and applies to the optimizer's state.
    effort: float  # The argument of CheckpointTiles.


# Samples, elements, the largest tensor's elements, the longest side, and every side after the first.
SavedBatchSize = tuple[int, int, int, int, tuple[int, ...]]
SavedStrategy = tuple[str, dict[str, Any]]  # The name of its class, and its fields.
# The size of each process's batch, the plan that was made for them, its peak in bytes, and its slowdown.
# From version 2 on, the plan is its strategies, and whether it also serves smaller batches.
SavedPlan = tuple[list[SavedBatchSize], SavedChoice | tuple[list[SavedStrategy], bool], int, float]


class SavedPlans(TypedDict):
    """The plans that a budget has made."""

    made_for: list[str]  # The budget, the kind of device, which parameters train, and the user's strategies.
    known: list[SavedPlan]
    added: NotRequired[list[SavedStrategy]]  # The strategies of the latest step.
    corrections: NotRequired[
        dict[str, float] | None
    ]  # The bytes that real steps took beyond the calculation.


class SavedOptimizer(TypedDict):
    """An optimizer's state, in which {"lowmem.tensor": name} stands for a tensor in the optimizer's file."""

    kind: str  # The name of its class.
    weights: list[list[tuple[tuple[int, ...], torch.dtype]]]  # Each parameter's shape and dtype, by group.
    state: dict[int, dict[str, Any]]  # The keys are the parameters' positions in the optimizer.
    rest: dict[str, Any]  # All else that its `state_dict` holds.


class SavedRun(TypedDict):
    """Everything about a run but the tensors that have files of their own."""

    scheduler: tuple[str, dict[str, Any]] | None  # The name of its class, and its `state_dict`.
    callbacks: dict[str, dict[str, Any]]  # By class name, with " 2", " 3" and so on where that repeats.
    run: str  # A random name, which tells this run's saves from others in the same directory.
    step: int
    epoch: int
    epoch_seconds: float  # The time spent so far on the unfinished epoch.
    history: SavedHistory
    runner: dict[str, Any] | None  # A `RunnerState`, or None before the first `fit`.
    processes: list[SavedProcess]  # They are in the order of their ranks.
    plans: SavedPlans | None
    optimizer: SavedOptimizer | None
    # For each optimizer and each of its groups, the positions of its parameters in the model and the loss.
    groups: NotRequired[list[list[list[int | None]]]]
