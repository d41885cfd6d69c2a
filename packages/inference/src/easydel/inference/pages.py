"""Which sample holds which page, and what the pages that nobody holds still contain. It all runs on the host."""

from collections import OrderedDict
from collections.abc import Sequence


class PagePool:
    """The pages of all layers that have one window. Page 0 is nobody's, and fills the unused places of a table.

    A page is known by the digests of the blocks in it, each of which covers all tokens up to that block's end.
    A freed page keeps them until it is taken again, so the prefix cache costs no memory of its own.
    """

    def __init__(self, count: int, page_size: int, window: int | None) -> None:
        self.count, self.page_size, self.window = count, page_size, window
        self._free = OrderedDict.fromkeys(range(1, count + 1))  # the first is taken first
        self._holders = [0] * (count + 1)
        self._digests: list[list[bytes]] = [[] for _ in range(count + 1)]
        self._index: dict[bytes, int] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def live(self, start: int, stop: int) -> range:
        """The places in a table of the pages that the tokens from `start` to `stop` read or write."""
        first = max(0, start - self.window + 1) if self.window else 0
        return range(first // self.page_size, -(-stop // self.page_size))

    def take(self) -> int:
        page = next(iter(self._free))
        self.hold(page)
        self._forget(page)
        return page

    def hold(self, page: int) -> None:
        self._free.pop(page, None)
        self._holders[page] += 1

    def is_free(self, page: int) -> bool:
        return page in self._free

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            self._free[page] = None
            if not any(self._index.get(digest) == page for digest in self._digests[page]):
                self._free.move_to_end(page, last=False)

    def remember(self, digest: bytes, page: int) -> None:
        self._index[digest] = page
        self._digests[page].append(digest)

    def recall(self, digests: Sequence[bytes], length: int, block: int) -> list[int] | None:
        """The live pages of a sequence that has read `length` tokens, if all are at hand. The last may hold more."""
        pages = []
        for place in reversed(self.live(length, length)):
            if (page := self._index.get(digests[min((place + 1) * self.page_size, length) // block - 1])) is None:
                return None
            pages.append(page)
        return pages[::-1]

    def forget_all(self) -> None:
        for page in range(self.count + 1):
            self._forget(page)

    def _forget(self, page: int) -> None:
        for digest in self._digests[page]:
            if self._index.get(digest) == page:
                del self._index[digest]
        self._digests[page].clear()
