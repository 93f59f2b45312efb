"""The paragraphs and tables of a memory report and of a comparison."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lowmem.base.display import Part, Table
from lowmem.base.sizes import format_size
from lowmem.trials.step_memory import ModuleCall, Moment

if TYPE_CHECKING:
    from lowmem.reports.comparison import Comparison
    from lowmem.reports.profiling import MemoryReport

_MOST_ROWS = 100
_WHY_CUDA_DIFFERS = (
    "Allocated is what tensors take. Reserved adds the blocks that torch's allocator keeps for reuse, and "
    "the gaps between them. The driver's figure, which nvidia-smi shows, adds the CUDA context, libraries "
    "and other processes, and does not fall when tensors are freed."
)


def report(report: "MemoryReport") -> list[Part]:
    job, peak = report._job, report.peak_bytes
    how = (
        f"measured on {report.device}"
        if report.measured
        else f"estimated with {report.device.type.upper()} kernels"
    )
    step = "Inference" if job.inference else f"Training with {type(job.setup.optimizer).__name__}"
    under = f" and {list(job.strategies)}" if job.strategies else ""
    breakdown = Table(["At the peak", "Bytes", "Share"], "<>>")
    breakdown.rows = [
        [name, format_size(size), f"{size / max(1, peak):.0%}"] for name, size in report.breakdown.items()
    ]
    setting = f"{step}{under}, batch of {report.samples}, {how}."
    parts: list[Part] = [f"Peak: {format_size(peak)}, {place(report.peak)}.\n{setting}", breakdown]
    if report.offloaded_bytes:
        parts.append(f"Offloaded: {format_size(report.offloaded_bytes)} more, in host memory or files.")
    if report.cuda is not None:
        parts += [
            Table(
                [name.title() for name in report.cuda], ">>>", [list(map(format_size, report.cuda.values()))]
            ),
            _WHY_CUDA_DIFFERS,
        ]
    parts += _page_of_tree(report)
    if not report.measured:
        parts.append(_rule_of_thumb(report))
    return parts + _advice(report)


def place(moment: Moment) -> str:
    if moment.phase == "update":
        return "in the optimizer's update"
    where = {None: "the loss", "": "the model's own code"}.get(moment.module, moment.module)
    return f"in the {moment.phase} of {where}" if moment.phase in ("forward", "backward") else "between steps"


def tree(report: "MemoryReport", depth: int | None) -> Table:
    training = not report._job.inference
    table = Table(["Module", "Output", "Change", *["Kept for backward"] * training], "<<>" + ">" * training)
    above: list[ModuleCall] = []
    for call in report.modules:
        above[call.depth :] = [call]
        if depth is None or call.depth <= depth:
            name = call.name.removeprefix(f"{above[-2].name}.") if len(above) > 1 else call.name
            label = "  " * call.depth + (f"{name} ({call.kind})" if name else call.kind)
            shape = "" if call.output_shape is None else "x".join(map(str, call.output_shape)) or "scalar"
            kept = [format_size(call.kept_bytes)] * training
            table.rows.append([label, shape, format_size(call.change_bytes, signed=True), *kept])
    return table


def _page_of_tree(report: "MemoryReport") -> list[Part]:
    depth = max((call.depth for call in report.modules), default=0)
    while depth > 1 and sum(call.depth <= depth for call in report.modules) > _MOST_ROWS:
        depth -= 1
    table = tree(report, depth)
    if len(table.rows) > _MOST_ROWS:
        table.rows[_MOST_ROWS // 2 : -_MOST_ROWS // 2] = [["  ...", *[""] * (len(table.headings) - 1)]]
    hidden = len(table.rows) < len(report.modules)
    return [table, *[f"report.tree() shows all {len(report.modules):,} calls."] * hidden]


def _rule_of_thumb(report: "MemoryReport") -> Table:
    columns = report.rule_of_thumb
    table = Table(["Rule of thumb", *map(str.title, columns)], "<" + ">" * len(columns))
    terms: dict[str, Callable[[Any], str]] = {
        "weights": lambda each: format_size(each.weights),
        "+ activations per sample x batch": lambda each: f"{format_size(each.per_sample)} x {each.samples}",
        "+ gradients": lambda each: format_size(each.gradients),
        "+ optimizer moments": lambda each: format_size(each.optimizer),
        "= total": lambda each: format_size(each.total),
        "under DDP, with gradients twice": lambda each: format_size(each.total_under_ddp),
    }
    table.rows = [[name, *map(show, columns.values())] for name, show in terms.items()]
    return table


def _advice(report: "MemoryReport") -> list[Part]:
    helpful = [advice for advice in report.advice if advice.helps]
    lines = ["What would help:" if helpful else "No further strategy would help."]
    for rank, advice in enumerate(helpful, 1):
        share, kind = advice.saves_bytes / report.peak_bytes, "exact" if advice.exact else "not exact"
        lines += [
            f"{rank}. {advice.code}",
            f"   Saves {format_size(advice.saves_bytes)} ({share:.0%}), {kind}. {advice.reason}",
        ]
    useless = [line for a in report.advice if not a.helps for line in (f"-  {a.code}", f"   {a.reason}")]
    return ["\n".join(lines), *(["\n".join(["What will not help:", *useless])] if useless else [])]


def comparison(comparison: "Comparison") -> list[Part]:
    table = Table(["", "Peak", "Of first", "Step", "Of first", "Exact", "Gradient error"], "<>>>>>>")
    first = next((entry for entry in comparison.values() if entry.error is None), None)
    notes = []
    for name, entry in comparison.items():
        if not (first and first.peak_bytes and first.seconds and entry.peak_bytes and entry.seconds):
            table.rows.append([name, entry.error or "", *[""] * 5])
            continue
        memory = [format_size(entry.peak_bytes), f"{entry.peak_bytes / first.peak_bytes:.2f}x"]
        time = [f"{entry.seconds:.3g} s", f"{entry.seconds / first.seconds:.2f}x"]
        error = "" if entry.verdict is None else f"{entry.verdict.grad_error:.1e}"
        table.rows.append(
            [name, *memory, *time, {True: "yes", False: "no", None: "unknown"}[entry.exact], error]
        )
        surprise = (
            entry.verdict is not None and not entry.verdict.ok and all(s.exact for s in entry.strategies)
        )
        notes += [
            f"{name}: {note}"
            for note in entry.warnings
            or ([entry.verdict.reason] if entry.verdict is not None and surprise else [])
        ]
    return [table, *notes]
