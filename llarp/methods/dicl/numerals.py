"""Series of whole numbers as a language model's text, and its distribution over each next number.

Shapes: K series, T numbers in each, V values that a number can take.
"""

import numpy as np
from numpy.typing import NDArray

from llarp.methods.frozen import FrozenModel, Read, Tokens
from llarp_base.errors import InputError

_NUMBERS_AT_ONCE = 32


class Numerals:
    """A number is one token from 0 to 999 if the tokeniser has those, and otherwise two single digits."""

    def __init__(self, model: FrozenModel) -> None:
        self._model = model
        encode = model.tokeniser.encode
        lead = len(encode("1,"))
        spelled = [encode(f"1,{number}")[lead:] for number in range(1000)]
        self._comma = encode("1,")[-1]
        if all(len(tokens) == 1 for tokens in spelled):
            self._digits = 1
            self.values = 1000
            symbols = spelled
        elif all(
            spelled[n] == spelled[n // 10] + spelled[n % 10] and len(spelled[n]) == 2 for n in range(10, 100)
        ):
            self._digits = 2
            self.values = 100
            symbols = spelled[:10]
        else:
            raise InputError(
                "DICL needs a tokeniser with a token for each single digit alone, or for 0 to 999."
            )
        self._symbols = [tokens[0] for tokens in symbols]

    def check_room(self, numbers: int) -> None:
        self._model.check_room(len(self._model.tokeniser.start) + (self._digits + 1) * (numbers + 1))

    def read(self, numbers_KT: Tokens, before: Read | None = None) -> Read:
        """Each number is followed by a comma."""
        digits = np.divmod(numbers_KT, 10) if self._digits == 2 else (numbers_KT,)
        columns = [
            *(np.array(self._symbols)[digit] for digit in digits),
            np.full_like(numbers_KT, self._comma),
        ]
        tokens_KN = np.stack(columns, axis=-1).reshape(len(numbers_KT), -1)
        if before is None:
            start = np.tile(np.array(self._model.tokeniser.start, np.int64), (len(numbers_KT), 1))
            tokens_KN = np.hstack([start, tokens_KN])
        return self._model.read(tokens_KN, before)

    def after(self, read: Read, count: int = 1) -> NDArray[np.float64]:
        """The distributions KTV of what follows each of the `count` numbers that were read last."""
        back_T = (self._digits + 1) * np.arange(count)[::-1]
        first_KTV = self._model.shares(read.hidden_BND[:, (-1 - back_T).tolist()], self._symbols)
        if self._digits == 1:
            return first_KTV
        # The second digit follows each possible first one. Following the true one would leak the answer.
        second = []
        for some in np.split(read.length - back_T, range(_NUMBERS_AT_ONCE, count, _NUMBERS_AT_ONCE)):
            paths = [(int(start), (digit,)) for start in some for digit in self._symbols]
            second.append(self._model.shares(self._model.branch(read, paths), self._symbols))
        joint = first_KTV[..., None] * np.hstack(second).reshape(*first_KTV.shape, -1)
        return joint.reshape(len(joint), count, -1)

    def roughly_after(self, read: Read, count: int) -> NDArray[np.float64]:
        """As `after`, for one series, at a tenth of the cost: only the likeliest first digit is followed.

        After any other, the second digit is uniform.
        """
        if self._digits == 1:
            return self.after(read, count)
        back_T = 3 * np.arange(count)[::-1]
        first_TV = self._model.shares(read.hidden_BND[0, (-1 - back_T).tolist()], self._symbols)
        likeliest_T = first_TV.argmax(axis=-1)
        starts = (read.length - back_T).tolist()
        paths = [(start, (self._symbols[digit],)) for start, digit in zip(starts, likeliest_T, strict=True)]
        second_TVV = np.full((count, 10, 10), 0.1)
        second_TVV[range(count), likeliest_T] = self._model.shares(
            self._model.branch(read, paths)[0], self._symbols
        )
        return np.reshape(first_TV[..., None] * second_TVV, (1, count, -1))
