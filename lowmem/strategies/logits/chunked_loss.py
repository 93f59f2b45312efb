from collections import Counter
from dataclasses import dataclass

from torch import Tensor

from lowmem.core.strategy import Context, Hooks, InternalHooks, Nesting, Strategy
from lowmem.errors import ConfigError, require_count
from lowmem.model.compiling import GraphBreaks
from lowmem.strategies.logits.deferrer import Deferrer
from lowmem.strategies.logits.heads import find_heads, find_table
from lowmem.strategies.logits.no_saving import LogitsSavings


@dataclass(frozen=True, repr=False)
class ChunkedLoss(Strategy):
    """Runs the output layer and its cross-entropy in chunks, so that the logits never exist whole. Exact.

    The output layer returns a stand-in for its logits. Any use that cannot be done in chunks
    computes the real ones, with a warning.

    Args:
        chunk_size: How many rows of logits (tokens or samples) exist at once. By default an eighth
            of them, from 128 to 1,024, or more where that many would take less than 1 MiB in fp32.
    """

    _nesting = Nesting.LOGITS
    chunk_size: int | None = None

    def __post_init__(self) -> None:
        require_count("chunk_size", self.chunk_size)

    def hooks(self, context: Context) -> Hooks:
        heads = find_heads(context.model)
        table = find_table(context.model, heads)
        if not heads and table is None:
            raise ConfigError(
                f"{self!r} found no nn.Linear in {type(context.model).__name__}, so there is no output layer "
                "to run in chunks. Compute the logits with an nn.Linear, which may share an embedding's "
                "weight, or remove the strategy."
            )
        notice = GraphBreaks(
            self,
            context.model,
            "To have both, give lowmem the result of torch.compile(model), or compile each block.",
        )
        owners = Counter(weight for _, weight in context.model.named_parameters(remove_duplicate=False))
        tied: set[Tensor] = {weight for weight, count in owners.items() if count > 1}
        deferrer = Deferrer(LogitsSavings(self, context, heads), self.chunk_size, table, tied, notice)
        return InternalHooks(
            around_forward=deferrer.around_forward,
            output_layers=dict.fromkeys(heads, deferrer.run_head),
            on_exit=notice.mend,
        )
