"""Holds the scratch memory in which plans keep their intermediate tensors."""

from __future__ import annotations

from trtbuild.engine.runtime.cuda import Buffer, Device


class ScratchPool:
    """One block of scratch memory for all plans that use it. They must never run at the same time.

    A CUDA graph hard-codes the block's address, so the block cannot grow. If a larger plan joins
    after the first call, it gets a new block, and the earlier plans keep the old one.
    """

    def __init__(self) -> None:
        self._size = 0
        self._block: Buffer | None = None

    def reserve(self, size: int) -> None:
        self._size = max(self._size, size)

    def block(self, device: Device) -> Buffer:
        """Return a block that fits every plan that has reserved memory so far."""
        if self._block is None or self._block.size < self._size:
            self._block = Buffer(device, self._size)
        return self._block
