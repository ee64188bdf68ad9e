"""Holds the scratch memory in which plans keep their intermediate tensors."""

from __future__ import annotations

import weakref
from typing import Protocol

from trtbuild.engine.runtime.cuda import Buffer, Device


class ScratchUser(Protocol):
    def move_to(self, scratch: Buffer) -> None:
        """Use this block from now on, since the one before it is about to be freed."""


class ScratchPool:
    """One block of scratch memory for all plans that use it. They must never run at the same time.

    When a plan needs more than the block has, all plans move to a larger one.
    """

    def __init__(self) -> None:
        self._block: Buffer | None = None
        self._users = weakref.WeakSet[ScratchUser]()

    def block_for(self, user: ScratchUser, device: Device, size: int) -> Buffer:
        """Return a block of at least `size` bytes."""
        if self._block is None or self._block.size < size:
            larger = Buffer(device, size)
            for each in self._users:
                each.move_to(larger)
            self._block = larger
        self._users.add(user)
        return self._block
