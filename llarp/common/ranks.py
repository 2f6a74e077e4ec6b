"""The processes of one job. Without torchrun there is one, and every exchange is trivial."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from llarp_base.errors import InputError, RunError

if TYPE_CHECKING:
    from torch import Tensor


class Ranks:
    rank = 0
    size = 1
    before_exchange: Callable[[], None] | None = None
    """Called before every exchange but `gather_numbers`, to serve ranks that are not there yet."""
    _shared_error: Exception | None = None

    def gather_numbers(self, number: int) -> list[int]:
        return [number]

    def gather_bytes(self, content: bytes) -> list[bytes]:
        """Every rank's `content`, on every rank."""
        return [content]

    def all_reduce(self, tensor: "Tensor") -> None:
        """Replace `tensor` by its sum over the ranks."""

    def count(self, amount: int) -> int:
        """Add to a counter that all ranks share, without waiting for them, and return its value."""
        return 0

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, which travels as JSON."""
        return [json.loads(part) for part in self.gather_bytes(json.dumps(value).encode())]

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block that fails on one rank fails on all, so none is left waiting. It must exchange nothing."""
        if self.size == 1:
            yield
            return
        failure = None
        try:
            yield
        except (InputError, RunError) as error:
            failure = isinstance(error, InputError), str(error)
        for is_input, message in filter(None, self.gather(failure)):
            self._shared_error = (InputError if is_input else RunError)(message)
            raise self._shared_error

    def all_have(self, error: Exception) -> bool:
        """Only after such an error are the ranks still in step, so that the job can go on."""
        return self.size == 1 or error is self._shared_error

    def on_first(self, action: Callable[[], bytes | None]) -> bytes:
        """Have rank 0 do `action`. Every rank gets its result, or its error."""
        with self.together():
            result = action() if self.rank == 0 else None
        return self.gather_bytes(result or b"")[0]
