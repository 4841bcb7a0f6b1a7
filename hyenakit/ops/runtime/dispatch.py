"""How a call to an op finds the backend that runs it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyenakit.ops.runtime import planning, usage
from hyenakit.ops.runtime.expressions import NoPlan
from hyenakit.ops.runtime.launch import this_thread
from hyenakit.ops.runtime.precision import autocast_disabled

AUTO = "auto"
ON_KERNELS = ("triton", "cublas")  # The built-in backends that launch our kernels.

BackendChoice = str | Mapping[str, str]
"""What a layer or config takes: one name for every op that has it, or a name per op."""

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

OPS: dict[str, "Op"] = {}


@dataclass(frozen=True)
class Backend:
    """One implementation of an op. Each function takes the op's validated arguments.

    `slower` is the measured rule for "auto": true where the next backend is the faster one.
    """

    run: Callable[..., Any]
    refuses: Callable[..., str | None] | None = None
    slower: Callable[..., bool] | None = None


@dataclass(frozen=True, repr=False)
class Explanation:
    """Each backend's reason to refuse a call (None if it accepts), and the one that would run."""

    op: str
    verdicts: dict[str, str | None]
    chosen: str | None

    def __repr__(self) -> str:
        lines = [f"{self.op} runs on {self.chosen or 'no backend'}"]
        for name, reason in self.verdicts.items():
            lines.append(f"  {name}: {'accepts' if reason is None else f'refuses: {reason}'}")
        return "\n".join(lines)


class Op:
    """An op's validation and its backends, fastest first.

    `prepare` takes the op's arguments, raises on bad ones and returns them ready for any backend.
    The last backend accepts every call, so "auto" never reaches one that is registered later.
    """

    def __init__(
        self,
        public: Callable[..., Any],
        prepare: Callable[..., Arguments] = lambda *args, **kwargs: (args, kwargs),
        **backends: Backend,
    ) -> None:
        self.name = public.__name__
        self.public = public
        self.prepare = prepare
        self.backends = backends
        self.built_in = tuple(backends)
        OPS[self.name] = self

    def __call__(self, backend: str, *args: Any, **kwargs: Any) -> Any:
        return planning.call(self._run, *args, backend=backend, **kwargs)

    def _run(self, *args: Any, backend: str, **kwargs: Any) -> Any:
        args, kwargs = self._validated(args, kwargs)
        chosen = self._choose(backend, args, kwargs)
        if chosen is None:
            verdicts = self._verdicts(args, kwargs)
            raise ValueError(
                f"backend {backend!r} cannot run this call on {_describe(args[0])}. "
                f"{Explanation(self.name, verdicts, None)}"
            )
        if not torch.compiler.is_compiling():
            self._announce(backend, chosen)
        with autocast_disabled(args[0].device):
            return self.backends[chosen].run(*args, **kwargs)

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        call = inspect.signature(self.public).bind(*args, **kwargs)
        call.apply_defaults()
        keywords = call.kwargs
        backend = keywords.pop("backend")
        args, kwargs = self._validated(call.args, keywords)
        chosen = self._choose(backend, args, kwargs)
        return Explanation(self.name, self._verdicts(args, kwargs), chosen)

    def check_name(self, backend: str) -> None:
        if not isinstance(backend, str) or (backend != AUTO and backend not in self.backends):
            names = ", ".join([AUTO, *self.backends])
            raise ValueError(f"{self.name} has no backend {backend!r}; choose from {names}")

    def _announce(self, asked: str, chosen: str) -> None:
        """Tell any trace which backend is about to run, or else those who record backends.

        A plan has no second derivative and cannot see the settings of foreign code. So it takes
        our kernels, and after them whatever "auto" falls back on.
        """
        if (trace := this_thread.trace) is None:
            return usage.report([(self.name, chosen)])
        fallback = asked == AUTO and trace.has_launched
        if not (fallback or (chosen in ON_KERNELS and chosen in self.built_in)):
            raise NoPlan
        trace.backends.append((self.name, chosen))

    def _validated(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        args, kwargs = self.prepare(*args, **kwargs)
        # Unset keywords are left out, so a foreign backend survives the op gaining one.
        return args, {name: value for name, value in kwargs.items() if value is not None}

    def _refusal(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        refuses = self.backends[name].refuses
        return None if refuses is None else refuses(*args, **kwargs) or None

    def _verdicts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, str | None]:
        return {name: self._refusal(name, args, kwargs) for name in self.backends}

    def _choose(self, backend: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        self.check_name(backend)
        for name in self._candidates(backend, args[0]):
            slower = self.backends[name].slower if backend == AUTO else None
            if not self._refusal(name, args, kwargs) and not (slower and slower(*args, **kwargs)):
                return name
        return None

    def _candidates(self, backend: str, first: Tensor) -> tuple[str, ...]:
        if backend != AUTO:
            return (backend,)
        # Off the GPU, Triton accepts calls only in its interpreter, which is never the fastest.
        return tuple(name for name in self.built_in if name != "triton" or first.is_cuda)


def _describe(x: Tensor) -> str:
    return f"a {x.dtype} tensor of shape {tuple(x.shape)} on {x.device}"


def _find(op: str | Callable[..., Any]) -> Op:
    name = getattr(op, "__name__", op)
    if not isinstance(name, str) or name not in OPS:
        raise ValueError(f"unknown op {name!r}; choose from {', '.join(OPS)}")
    return OPS[name]


def explain(op: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Say what each backend of `op` (the function or its name) makes of a call. Runs nothing."""
    return _find(op).explain(*args, **kwargs)


def register_backend(
    op: str | Callable[..., Any],
    name: str,
    fn: Callable[..., Any],
    refuses: Callable[..., str | None] | None = None,
) -> None:
    """Make `fn` the backend `name` of `op`. It runs only when named; "auto" is unchanged.

    `fn` is differentiable and takes the op's arguments, validated, less `backend` and any keyword
    that is None. `refuses` takes the same and returns why `fn` cannot run the call, or None.
    Registering one of your own names again replaces it.
    """
    target = _find(op)
    if not isinstance(name, str) or not name:
        raise ValueError(f"name must be a non-empty string, got {name!r}")
    if name == AUTO or name in target.built_in:
        raise ValueError(f"name {name!r} is built into {target.name}; choose another")
    if not callable(fn) or not (refuses is None or callable(refuses)):
        raise TypeError("fn and refuses must be functions of the op's arguments")
    target.backends[name] = Backend(fn, refuses)


def bind(choice: BackendChoice) -> dict[str, str]:
    """Turn a layer's or config's `backend` into one backend name for every op."""
    if isinstance(choice, Mapping):
        for op, name in choice.items():
            _find(op).check_name(name)
        return {op: choice.get(op, AUTO) for op in OPS}
    names = dict.fromkeys([AUTO, *(name for op in OPS.values() for name in op.backends)])
    if not isinstance(choice, str) or choice not in names:
        raise ValueError(f"unknown backend {choice!r}; choose from {', '.join(names)}")
    return {op.name: choice if choice in op.backends else AUTO for op in OPS.values()}
