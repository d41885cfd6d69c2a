"""The nodes that a task selects."""

from typing import Any

from ..inspection import mentions
from .dataset import DatasetNode
from .nodes import Node
from .tasks import Owner


class ExecutableGraph:
    """A selection of a graph's nodes, by name, with the programs compiled for it."""

    def __init__(self, graph: Owner, uids: tuple[str, ...]) -> None:
        self.graph = graph
        self.uids: dict[str, str] = {}
        for uid in uids:
            if (other := self.uids.setdefault(uid.split("/")[1], uid)) != uid:
                raise ValueError(f"nodes {other!r} and {uid!r} share a name, so one task can't select both")
        self.nodes: dict[str, Node] = {name: graph.nodes[uid] for name, uid in self.uids.items()}
        first: dict[int, str] = {}
        for uid in uids:
            if (other := first.setdefault(id(graph.nodes[uid]), uid)) != uid:
                raise ValueError(f"{other!r} and {uid!r} are one node, which a task can select only once; make two")
        self.datasets = {name: node for name, node in self.nodes.items() if isinstance(node, DatasetNode)}
        self.hosts = {name: node for name, node in self.nodes.items() if not node.traced}
        self.edges: set[tuple[str, str]] = set()
        self.programs: list[Any] = []  # The step keeps them here, from task to task.

    def __getitem__(self, name: str) -> Node:
        if name not in self.nodes:
            raise ValueError(f"no node named {name!r} is selected; the nodes are {list(self.nodes)}")
        return self.nodes[name]

    def __contains__(self, name: str) -> bool:
        return name in self.nodes

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "programs": []}

    def narrowed(self, name: str) -> tuple[str, ...]:
        """The uids of the node `name` and of all that it reads."""
        found, waiting = {name}, [name]
        while waiting:
            reader = waiting.pop()
            reads = mentions(self[reader]) | {read for by, read in self.edges if by == reader}
            waiting += (reads & self.nodes.keys()) - found
            found.update(waiting)
        return tuple(uid for name, uid in self.uids.items() if name in found)
