"""A CUDA card's own rates, which the simulated GPU and the planner's model of time are built from.

python -m benchmarks.rates [--quick] [--out FOLDER]
"""

import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import harness

Rate = tuple[str, float, str]  # What was measured, the figure, and its unit.


def seconds_for(work: Callable[[], object], repeats: int) -> float:
    """The median of three timings by the device's events, each of `repeats` calls in a row."""
    times = []
    for _ in range(4):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        start.record()
        for _ in range(repeats):
            work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / repeats)
    return statistics.median(times[1:])  # The first loads the kernels.


def number_formats() -> Iterator[tuple[str, torch.dtype]]:
    """TF32 is on or off, as the format needs, until the next one is asked for."""
    formats = {"float32": torch.float32, "float16": torch.float16}
    if torch.cuda.get_device_capability() >= (8, 0):
        formats |= {"tf32": torch.float32, "bfloat16": torch.bfloat16}
    for name, dtype in formats.items():
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = name == "tf32"
        yield name, dtype


def arithmetic(quick: bool, repeats: int) -> Iterator[Rate]:
    side, images, tokens = (1024, 1, 256) if quick else (8192, 128, 4096)
    for name, dtype in number_formats():
        draw = partial(torch.randn, dtype=dtype, device="cuda")
        image, weight, query = draw(images, 128, 28, 28), draw(128, 128, 3, 3), draw(4, 8, tokens, 64)
        kernels = {
            "matrix product": (partial(torch.mm, draw(side, side), draw(side, side)), 2 * side**3),
            "convolution": (partial(F.conv2d, image, weight, padding=1), 2 * 9 * 128 * image.numel()),
            "attention": (
                partial(F.scaled_dot_product_attention, query, query, query),
                4 * tokens * query.numel(),
            ),
        }
        for kernel, (work, flops) in kernels.items():
            yield f"{kernel}, {name}", flops / seconds_for(work, repeats) / 1e12, "TFLOP/s"


def traffic(quick: bool, repeats: int) -> Iterator[Rate]:
    numbers = 2**22 if quick else 2**26
    first, second = (torch.randn(numbers, device="cuda") for _ in range(2))
    pageable, side = torch.randn(numbers), torch.cuda.Stream()
    pinned, other_pinned = pageable.pin_memory(), pageable.pin_memory()

    def copy(target: Tensor, source: Tensor) -> Callable[[], Tensor]:
        return partial(target.copy_, source, non_blocking=True)

    def both_ways() -> None:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            other_pinned.copy_(second, non_blocking=True)
        first.copy_(pinned, non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)

    # Each with how many times it moves the tensor's bytes.
    transfers = {
        "device memory, read and written": (partial(first.add_, second), 3),
        "pinned memory to the device": (copy(first, pinned), 1),
        "the device to pinned memory": (copy(pinned, first), 1),
        "each way, with both at once": (both_ways, 1),
        "pageable memory to the device": (copy(first, pageable), 1),
        "the device to pageable memory": (copy(pageable, first), 1),
    }
    for name, (work, times) in transfers.items():
        yield name, times * first.nbytes / seconds_for(work, repeats) / 1e9, "GB/s"


def overheads(launches: int) -> Iterator[Rate]:
    small, before = torch.ones(8, 8, device="cuda"), torch.cuda.memory_allocated()
    F.linear(small, small, small[0].clone())
    yield "cuBLAS's workspaces for one thread", (torch.cuda.memory_allocated() - before) / harness.MIB, "MiB"
    yield "launching an element-wise kernel", 1e6 * seconds_for(partial(small.mul, 2), launches), "µs"
    yield "launching a matrix product", 1e6 * seconds_for(partial(small.mm, small), launches), "µs"
    yield "reading a number", 1e6 * seconds_for(small[0, 0].item, launches), "µs"


def main() -> None:
    parser = harness.parser_for(__doc__)
    options = parser.parse_args()
    if options.device.type != "cuda":
        parser.error("these are a CUDA card's rates, and the device is not one")
    repeats = 1 if options.quick else 10
    with torch.cuda.device(options.device):
        rates = [
            *overheads(100 * repeats),
            *traffic(options.quick, repeats),
            *arithmetic(options.quick, repeats),
        ]
    lines = [[name, f"{figure:,.1f} {unit}"] for name, figure, unit in rates]
    harness.save(
        "rates", options, {name: figure for name, figure, _ in rates}, harness.table(["", "Rate"], lines)
    )


if __name__ == "__main__":
    main()
