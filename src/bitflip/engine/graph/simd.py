"""Sixteen float32 at a time, for numba. LLVM maps them to whatever registers the processor has."""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import NDArray

Floats = NDArray[np.float32]

LANES = 16
inlined: Any = njit(forceinline=True, error_model="numpy", _nrt=False)
_LLVM_TYPE = ir.VectorType(ir.FloatType(), LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


VECTOR = _VectorType("float32x16")
register_model(_VectorType)(lambda manager, own: models.PrimitiveModel(manager, own, _LLVM_TYPE))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), _LLVM_TYPE.as_pointer())


def _repeated(builder: Any, number: Any) -> Any:
    first = builder.insert_element(_LLVM_TYPE(None), number, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, LANES)(None))


@intrinsic  # type: ignore[untyped-decorator]
def load(_: Any, array: Any, start: Any) -> Any:
    """From a flat place in a contiguous array, which is not checked."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return VECTOR(array, types.intp), build


@intrinsic  # type: ignore[untyped-decorator]
def store(_: Any, array: Any, start: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return types.none(array, types.intp, VECTOR), build


@intrinsic  # type: ignore[untyped-decorator]
def splat(_: Any, number: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _repeated(builder, arguments[0])

    return VECTOR(types.float32), build


@intrinsic  # type: ignore[untyped-decorator]
def load_one(_: Any, array: Any, place: Any) -> Any:
    """One number, into every lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        return _repeated(
            builder, builder.load(builder.bitcast(address, ir.FloatType().as_pointer()))
        )

    return VECTOR(array, types.intp), build


@intrinsic  # type: ignore[untyped-decorator]
def at_least(_: Any, vector: Any, floor: Any) -> Any:
    """NaN stays NaN, as in torch's ReLU."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments), *reversed(arguments))

    return VECTOR(VECTOR, VECTOR), build


def _define(operation: Any, instruction: str) -> None:
    @intrinsic  # type: ignore[untyped-decorator]
    def apply(_: Any, left: Any, right: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            # "contract" lets a product and a sum become one fused instruction.
            return getattr(builder, instruction)(*arguments, flags=["contract"])

        return VECTOR(VECTOR, VECTOR), build

    @overload(operation, jit_options={"forceinline": True})
    def choose(left, right):  # type: ignore[no-untyped-def]  # numba compares the signatures.
        return (lambda left, right: apply(left, right)) if left == right == VECTOR else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


@inlined  # type: ignore[untyped-decorator]
def store_six_sums(
    rows: Floats,
    first: int,
    step: int,
    matrix: Floats,
    at: int,
    terms: int,
    products: Floats,
    to: int,
    gap: int,
) -> None:
    """Six rows, `step` apart, times a matrix `[terms, LANES]`. The sums fill AVX2's registers."""
    a = b = c = d = e = f = splat(0)
    for term in range(terms):
        weights, here = load(matrix, at + term * LANES), first + term
        a = a + weights * load_one(rows, here)
        b = b + weights * load_one(rows, here + step)
        c = c + weights * load_one(rows, here + 2 * step)
        d = d + weights * load_one(rows, here + 3 * step)
        e = e + weights * load_one(rows, here + 4 * step)
        f = f + weights * load_one(rows, here + 5 * step)
    store(products, to, a)
    store(products, to + gap, b)
    store(products, to + 2 * gap, c)
    store(products, to + 3 * gap, d)
    store(products, to + 4 * gap, e)
    store(products, to + 5 * gap, f)
