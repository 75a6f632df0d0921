"""Arrays behind a pointer: arguments, loop variables, and arrays read at a computed index."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from tts_jax.fusion.emitter import (
    BOOL,
    INDEX,
    WIDTH,
    Emitter,
    Value,
    Values,
    constant,
    each,
    llvm_type,
)


@dataclass(frozen=True)
class Memory:
    """An array stored element by element, with the lanes of each element side by side.

    Element i of lane j is at `pointer[i * lanes + j]`. If `lanes` is None, all lanes share one
    copy. Offsets are not checked: callers keep them inside the array.
    """

    emit: Emitter
    pointer: str
    shape: tuple[int, ...]
    dtype: np.dtype
    lanes: Value | None

    @classmethod
    def allocate(
        cls, emit: Emitter, shape: tuple[int, ...], dtype: np.dtype, varying: bool
    ) -> Self:
        """Reserve room on the stack. LLVM moves it to registers if every offset is constant."""
        lanes = Value(WIDTH, INDEX) if varying else None
        memory = cls(emit, "%" + emit.new_name(), shape, dtype, lanes)
        slots = f"[{memory.size} x {llvm_type(memory._stored, varying)}]"
        emit.stack.append(f"{memory.pointer} = alloca {slots}")
        return memory

    @classmethod
    def holding(cls, emit: Emitter, array: Values, varying: bool = False) -> Self:
        """Copy an array to the stack."""
        dtype = array.flat[0].dtype if array.size else INDEX
        memory = cls.allocate(emit, array.shape, dtype, varying or is_varying(array))
        memory.store(array)
        return memory

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def varying(self) -> bool:
        return self.lanes is not None

    def load(self) -> Values:
        self.emit.check_size(self.size)
        return each(lambda i: self.read(constant(i, INDEX)), np.arange(self.size)).reshape(
            self.shape
        )

    def store(self, array: Values) -> None:
        for i, value in enumerate(array.flat):
            self.write(constant(i, INDEX), value)

    def read(self, offset: Value) -> Value:
        varying = self.varying or offset.varying
        loaded, address = llvm_type(self._stored, varying), self._address(offset)
        if offset.varying:
            text = f"call {loaded} @llvm.masked.gather({address}, {_ALL}, {loaded} poison)"
        else:
            text = f"load {loaded}, {address}, align {self.dtype.itemsize}"
        return self.emit.convert(Value(self.emit.assign(text), self._stored, varying), self.dtype)

    def write(self, offset: Value, value: Value) -> None:
        assert value.dtype == self.dtype
        assert self.varying or not (value.varying or offset.varying)
        value = self.emit.convert(value, self._stored)
        value, address = self.emit.spread(value) if self.varying else value, self._address(offset)
        if offset.varying:
            self.emit.write(f"call void @llvm.masked.scatter({value}, {address}, {_ALL})")
        else:
            self.emit.write(f"store {value}, {address}, align {self.dtype.itemsize}")

    @property
    def _stored(self) -> np.dtype:
        return np.dtype(np.uint8) if self.dtype == BOOL else self.dtype

    def _address(self, offset: Value) -> str:
        """Return one pointer, or one for each lane if the offset varies."""
        emit = self.emit
        if self.lanes is not None:
            offset = emit.op("mul", offset, self.lanes)
            if offset.varying:
                lane = emit.compute(f"call {llvm_type(INDEX, True)} @llvm.stepvector()")
                offset = emit.op("add", offset, Value(lane, INDEX, True))
        element = llvm_type(self._stored, False)
        address = emit.compute(f"getelementptr {element}, ptr {self.pointer}, {offset}")
        return f"<{WIDTH} x ptr> {address}" if offset.varying else f"ptr {address}"


_ALL = f"<{WIDTH} x i1> splat (i1 true)"

Operand = Values | Memory


def is_varying(array: Values) -> bool:
    return any(value.varying for value in array.flat)


def loaded(operand: Operand) -> Values:
    return operand.load() if isinstance(operand, Memory) else operand


def in_memory(emit: Emitter, operand: Operand) -> Memory:
    return operand if isinstance(operand, Memory) else Memory.holding(emit, operand)
