"""Layers that work on each element by itself."""

from __future__ import annotations

from typing import Literal, Unpack

from numpy.typing import DTypeLike

from ulna.network import arguments as a
from ulna.network import enums as e
from ulna.network import layers
from ulna.network.arguments import choice
from ulna.network.assembly import Assembly, Operand, Options, Scaling, Tensor, storage_of


class ElementwiseMethods(Assembly):
    def activation(
        self, x: Tensor, function: a.Activation, a: float = 1.0, b: float | None = None, **options: Unpack[Options]
    ) -> Tensor:
        """`a` and `b` are Arm NN's: `a * tanh(b * x)`, `a * x + b`, the upper and lower bound, a slope or alpha."""
        chosen = choice(e.ActivationFunction, function)
        if b is None:
            b = 1.0 if chosen is e.ActivationFunction.TanH else 0.0
        return self.layer(layers.Activation(chosen, float(a), float(b)), x, **options)

    def relu(self, x: Tensor, limit: float | None = None, **options: Unpack[Options]) -> Tensor:
        if limit is None:
            return self.activation(x, "relu", **options)
        return self.activation(x, "bounded_relu", limit, **options)

    def unary(self, operation: a.Unary, x: Tensor, **options: Unpack[Options]) -> Tensor:
        return self.layer(layers.ElementwiseUnary(choice(e.UnaryOperation, operation)), x, **options)

    def binary(self, operation: a.Binary, x: Operand, y: Operand, **options: Unpack[Options]) -> Tensor:
        """Operands broadcast as in NumPy. Tensors also have the operators `+ - * /`."""
        return self.layer(layers.ElementwiseBinary(choice(e.BinaryOperation, operation)), x, y, **options)

    def compare(self, operation: a.Comparison, x: Operand, y: Operand, **options: Unpack[Options]) -> Tensor:
        return self.layer(layers.Comparison(choice(e.ComparisonOperation, operation)), x, y, **options)

    def logical(self, operation: Literal["and", "or"], x: Operand, y: Operand, **options: Unpack[Options]) -> Tensor:
        return self.layer(layers.LogicalBinary(choice(e.LogicalBinaryOperation, operation, "Logical")), x, y, **options)

    def floor(self, x: Tensor, **options: Unpack[Options]) -> Tensor:
        return self.layer(layers.Floor(), x, **options)

    def prelu(self, x: Tensor, slopes: Operand, **options: Unpack[Options]) -> Tensor:
        return self.layer(layers.Prelu(), x, slopes, **options)

    def quantize(self, x: Tensor, dtype: DTypeLike, quantization: Scaling, *, name: str = "") -> Tensor:
        return self.layer(layers.Quantize(), x, dtype=dtype, quantization=quantization, name=name)

    def dequantize(self, x: Tensor, dtype: DTypeLike = "float32", *, name: str = "") -> Tensor:
        return self.layer(layers.Dequantize(), x, dtype=dtype, name=name)

    def cast(self, x: Tensor, dtype: DTypeLike, quantization: Scaling | None = None, *, name: str = "") -> Tensor:
        """Convert the stored numbers, whatever they stand for."""
        return self.layer(layers.Cast(storage_of(dtype, quantization)), x, name=name)

    def fake_quantization(self, x: Tensor, low: float = -6, high: float = 6, **options: Unpack[Options]) -> Tensor:
        return self.layer(layers.FakeQuantization(low, high), x, **options)
