"""A list of optimizers, or of schedulers, as one object. The members hold all the state."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from itertools import count
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lowmem.base.gradients import parameters_of
from lowmem.errors import ConfigError

OptimizerArgument = Optimizer | Sequence[Optimizer] | None


class _Joined:
    """It can be indexed like the list, and its class is named after the members, as in "Muon + AdamW"."""

    def __init__(self, members: Sequence[Any]) -> None:
        self.members = tuple(members)

    @classmethod
    def of(cls, members: Sequence[Any]) -> Any:
        # Messages and saved runs name an optimizer or a scheduler by its class.
        return type(" + ".join(type(each).__name__ for each in members), (cls,), {})(members)

    def __getitem__(self, index: int) -> Any:
        return self.members[index]

    def __len__(self) -> int:
        return len(self.members)

    def __repr__(self) -> str:
        return repr(list(self.members))

    def __reduce__(self) -> Any:
        return type(self).__bases__[0].of, (self.members,)  # type: ignore[attr-defined]

    def _call_those_with(self, method: str, *args: Any) -> None:
        for member in self.members:
            if callable(call := getattr(member, method, None)):
                call(*args)

    def _check_count(self, saved: Sequence[Any]) -> None:
        if len(saved) != len(self):
            raise ConfigError(
                f"The state was not saved from a list like {type(self).__name__}. Build the list as it was."
            )


class Optimizers(_Joined, Optimizer):
    """Optimizers over separate parameters, which step in the order of the list."""

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]

    @property
    def state(self) -> "_JoinedState":  # type: ignore[override]
        return _JoinedState(self.members)

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return {key: value for member in self.members for key, value in member.defaults.items()}

    def step(self) -> None:  # type: ignore[override]
        self._call_those_with("step")

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._call_those_with("zero_grad", set_to_none)

    def train(self) -> None:
        self._call_those_with("train")

    def eval(self) -> None:
        self._call_those_with("eval")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ConfigError("There are several optimizers. Add the group to one, as in optimizer[0].")

    def register_step_pre_hook(self, hook: Callable[..., Any]) -> Any:
        return self.members[0].register_step_pre_hook(hook)

    def register_step_post_hook(self, hook: Callable[..., Any]) -> Any:
        return self.members[-1].register_step_post_hook(hook)

    def state_dict(self) -> dict[str, Any]:
        """In torch's layout, with the parameters numbered through. "members" has what else each one keeps."""
        numbers, state, rests = count(), dict[int, Any](), []
        groups = [{**each, "params": [next(numbers) for _ in each["params"]]} for each in self.param_groups]
        for member, own in self._numbered():
            rests.append(rest := dict(member.state_dict()))
            if rest.keys() >= {"state", "param_groups"}:
                state |= {own[key]: each for key, each in rest["state"].items() if isinstance(key, int)}
                rest["state"] = {key: each for key, each in rest["state"].items() if not isinstance(key, int)}
        return {"state": state, "param_groups": groups, "members": rests}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_count(state_dict.get("members", ()))
        state = state_dict["state"]
        for (member, own), rest in zip(self._numbered(), state_dict["members"], strict=True):
            found = {key: state[number] for key, number in enumerate(own) if number in state}
            member.load_state_dict({**rest, "state": rest["state"] | found} if found else rest)

    def _numbered(self) -> Iterator[tuple[Optimizer, range]]:
        own = range(0)
        for member in self.members:
            own = range(own.stop, own.stop + len(parameters_of(member)))
            yield member, own


class _JoinedState(MutableMapping[Any, Any]):
    """The states of several optimizers as one mapping."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self._members = members

    def _holder(self, key: Any) -> Any:
        """The state that has this key, or else that of the optimizer which steps this parameter."""
        for member in self._members:
            if key in member.state:
                return member.state
        return next((each.state for each in self._members if key in set(parameters_of(each))), {})

    def __getitem__(self, key: Any) -> Any:
        return self._holder(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._holder(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._holder(key)[key]

    def __contains__(self, key: Any) -> bool:
        return any(key in member.state for member in self._members)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Any]:
        return (key for member in self._members for key in member.state)

    def __len__(self) -> int:
        return sum(len(member.state) for member in self._members)


class Schedulers(_Joined):
    """Schedulers that step together."""

    def step(self, *metric: Any) -> None:
        self._call_those_with("step", *metric)

    def state_dict(self) -> dict[str, Any]:
        return {"members": [member.state_dict() for member in self.members]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_count(state_dict.get("members", ()))
        for member, state in zip(self.members, state_dict["members"], strict=True):
            member.load_state_dict(state)


class _PlateauSchedulers(Schedulers, ReduceLROnPlateau):
    """Schedulers that all step on the validation loss."""


def members_of(value: Any) -> Sequence[Any]:
    """The optimizers or schedulers that this one stands for."""
    return value.members if isinstance(value, _Joined) else () if value is None else (value,)


def set_optimizer_mode(optimizer: Any, *, training: bool) -> None:
    """A schedule-free optimizer trains at one point and is evaluated at another, and moves the weights."""
    if all(callable(getattr(optimizer, name, None)) for name in ("train", "eval")):
        optimizer.train() if training else optimizer.eval()


def as_one_optimizer(given: OptimizerArgument) -> Optimizer | None:
    return _as_one(given, "optimizer", Optimizers)


def as_one_scheduler(given: Any) -> Any:
    on_plateau = isinstance(given, list | tuple) and {isinstance(each, ReduceLROnPlateau) for each in given}
    if on_plateau == {True, False}:
        raise ConfigError(
            "The list mixes ReduceLROnPlateau, which steps on the validation loss, with other schedulers. "
            "Pass one kind, and step the other in a callback or in your own loop."
        )
    return _as_one(given, "scheduler", _PlateauSchedulers if on_plateau == {True} else Schedulers)


def _as_one(given: Any, name: str, kind: type[_Joined]) -> Any:
    if not isinstance(given, list | tuple):
        return given
    if not given:
        raise ConfigError(f"{name} is an empty list. Put at least one in it, or leave the argument out.")
    if len(set(map(id, given))) < len(given):
        raise ConfigError(f"The list has the same {name} twice, which would step twice. Name each one once.")
    return given[0] if len(given) == 1 else kind.of(given)
