"""The processes of one run, and the small messages by which they stay in step."""

import json
import pickle
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lowmem import errors
from lowmem.errors import LowmemError

FRAME_BYTES = 1024  # Every message begins with a frame of this size, so a failure can stand in for any.
_HEADER_BYTES = 8
_FAILURE = b"!"  # Neither a pickle nor a zlib stream begins with it.
_ANNOUNCED = "_lowmem_announced"


class Processes:
    """The processes of a run, as one of them sees them. By default there is only this one.

    Attributes:
        host_group: Carries messages and CPU tensors, so that they never wait for a GPU.
        before_failing: Makes the collectives that the others wait in before they can hear of a failure.
    """

    def __init__(self, rank: int = 0, count: int = 1, host_group: Any = None) -> None:
        self.rank, self.count, self.host_group = rank, count, host_group
        self.before_failing: Callable[[], None] | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def group_for(self, device: torch.device) -> Any:
        return self.host_group if device.type == "cpu" else None

    def tell(self, message: Any = None) -> list[Any]:
        """Every process's message, in the order of their ranks. Raises if one of them has failed.

        A message is what JSON can hold. Unless it is long, it takes one collective of a small tensor.
        """
        return [message] if self.count == 1 else list(map(unpacked, self._replies(packed(message))))

    def exchange(self, message: Any = None) -> list[Any]:
        """As `tell`, for any object that can be pickled. It is for messages that are not in every update."""
        return [message] if self.count == 1 else list(map(pickle.loads, self._replies(pickle.dumps(message))))

    def from_main(self, message: Any) -> Any:
        return self.exchange(message if self.is_main else None)[0]

    def any(self, flag: bool) -> bool:
        return any(self.tell(flag))

    @contextmanager
    def together(self) -> Iterator[None]:
        """If one process fails inside, all raise: the failure takes the place of its next message."""
        try:
            yield
        except Exception as error:
            if self.count > 1 and not is_announced(error):
                failure = packed([type(announced(error)).__name__, str(error)])
                with suppress(RuntimeError):  # The others may be gone already.
                    if self.before_failing is not None:
                        self.before_failing()
                    self._gather(_FAILURE + failure)
            raise
        finally:
            self.before_failing = None
        self.tell()

    def _replies(self, payload: bytes) -> list[bytes]:
        replies = self._gather(payload)
        for rank, reply in enumerate(replies):
            if reply.startswith(_FAILURE):
                name, text = unpacked(reply.removeprefix(_FAILURE))
                kind: Any = getattr(errors, name, None)
                known = isinstance(kind, type) and issubclass(kind, LowmemError)
                error = (kind if known else LowmemError)(f"Process {rank} failed with {name}: {text}")
                raise announced(error)
        return replies

    def _gather(self, payload: bytes, size: int = FRAME_BYTES) -> list[bytes]:
        frames = list(torch.empty(self.count, size, dtype=torch.uint8, device="cpu"))
        dist.all_gather(frames, as_frame(payload, size), group=self.host_group)
        needed = _HEADER_BYTES + max(map(_length_in, frames))
        return list(map(payload_in, frames)) if needed <= size else self._gather(payload, needed)


def packed(message: Any) -> bytes:
    return zlib.compress(json.dumps(message).encode())


def unpacked(payload: bytes) -> Any:
    return json.loads(zlib.decompress(payload))


def as_frame(payload: bytes, size: int = FRAME_BYTES) -> Tensor:
    """The payload's length, and as much of it as fits."""
    content = len(payload).to_bytes(_HEADER_BYTES) + payload
    return torch.frombuffer(bytearray(content[:size].ljust(size, b"\0")), dtype=torch.uint8)


def payload_in(frame: Tensor) -> bytes:
    """It is empty if it did not fit."""
    end = _HEADER_BYTES + _length_in(frame)
    return frame.numpy()[_HEADER_BYTES:end].tobytes() if end <= len(frame) else b""


def _length_in(frame: Tensor) -> int:
    return int.from_bytes(frame.numpy()[:_HEADER_BYTES].tobytes())


def announced(error: BaseException) -> BaseException:
    """Marks an error that the other processes know of, or cannot be told of."""
    setattr(error, _ANNOUNCED, True)
    return error


def is_announced(error: BaseException) -> bool:
    return getattr(error, _ANNOUNCED, False)


ALONE = Processes()
