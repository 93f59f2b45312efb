from dataclasses import dataclass

from lowmem.core.strategy import Context, Hooks, Nesting, Strategy
from lowmem.errors import ConfigError
from lowmem.strategies.activations.compressor import Compressor
from lowmem.strategies.activations.quantizer import Quantizer
from lowmem.strategies.activations.tally import PackedBytes

_LOSSLESS_ADVICE = (
    "Backward reads the values of nearly all that this model keeps. Use OffloadActivations() or "
    "checkpointing, which are exact too, or round the values with CompressActivations(bits=8)."
)
_ROUNDING_ADVICE = (
    "The rest must stay exact: the inputs of checkpoints and custom autograd functions, and values that "
    "backward divides by or exponentiates. OffloadActivations() moves those too."
)


@dataclass(frozen=True, repr=False)
class CompressActivations(Strategy):
    """Keeps only what backward reads of each activation. Exact, unless `bits` is given.

    That is one bit for a ReLU's sign or a dropout mask, a byte for a max-pool's index, and nothing
    where only the shape is read, as by pooling and frozen convolutions.

    Args:
        bits: 8 or 4, to also round the values that backward does read, at random and without bias.
    """

    _nesting = Nesting.ACTIVATIONS
    bits: int | None = None

    def __post_init__(self) -> None:
        if self.bits is not None and (type(self.bits) is not int or self.bits not in (4, 8)):
            raise ConfigError(
                f"bits is {self.bits!r}, but activations are rounded to 8 or 4 bits. "
                "Give one of those, or leave it out to lose nothing."
            )

    @property
    def exact(self) -> bool:
        return self.bits is None

    def hooks(self, context: Context) -> Hooks:
        quantizer = None if self.bits is None else Quantizer(self.bits)
        tally = PackedBytes(self, context, _LOSSLESS_ADVICE if self.exact else _ROUNDING_ADVICE)
        return Hooks(pack=Compressor(quantizer, tally), around_forward=tally.around_forward, state=quantizer)
