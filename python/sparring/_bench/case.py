"""What a benchmark is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor
from torch.autograd import grad

Function = Callable[..., Tensor]
Run = Callable[[], object]


def derivatives(function: Function, a: Tensor, b: Tensor, seed: Tensor, second: bool = False) -> tuple[Tensor, ...]:
    """The result, and its gradients or, if `second`, those of the sum of their squares."""
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    out = function(a, b)
    gradients = grad(out, (a, b), seed, create_graph=second)
    if second:
        gradients = grad(gradients[0].square().sum() + gradients[1].square().sum(), (a, b))
    return out.detach(), *gradients


@dataclass
class Peer:
    """A PyTorch way to do the same job."""

    name: str
    function: Function
    eager: bool = True  # False if only a compiler can keep its intermediate results out of memory
    compilable: bool = True
    needs_compiler: bool = False  # it has compiled parts of its own
    can_be_captured: bool = True  # False if it waits for the GPU, so that it is timed eagerly
    does_the_job: bool = True  # False for a yardstick, which is shown but never counts as the fastest peer


@dataclass
class Workload:
    ours: Function
    drive: Callable[[Function], Run]  # binds a function to the data, and adds the derivatives that the case takes
    check: Callable[[], None]  # raises AssertionError if our result is wrong
    peers: list[Peer] = field(default_factory=list)
    calls: int = 1  # of the function, in one run


@dataclass
class Case:
    name: str
    shape: tuple[int, ...]
    make: Callable[["Case"], Workload]  # called with the device as PyTorch's default
    host_time: bool = False  # time the Python call instead of the work that it queues

    @property
    def label(self) -> str:
        return f"{self.name} {'x'.join(map(str, self.shape))}"


@dataclass
class Result:
    case: str
    shape: str
    microseconds: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    yardsticks: dict[str, float] = field(default_factory=dict)
    family: str = ""

    @property
    def best_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)
