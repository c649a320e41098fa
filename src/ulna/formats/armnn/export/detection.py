"""Detection, which Arm NN has only as a whole. The model is traced again with it kept as one op."""

from collections.abc import Sequence

from ulna.formats.armnn.export.exporter import Exporter, lacking, rule
from ulna.frontend import ImportedGraph
from ulna.ir import Graph, Node, TensorType, Value
from ulna.network import Tensor, layers
from ulna.ops import Builder, NonMaxSuppression
from ulna.ops.compose.detection import DetectionOptions, Detections, detect
from ulna.ops.families import Opaque
from ulna.records import record


@record
class _Detect(Opaque):
    options: DetectionOptions

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        b = Builder()
        boxes, scores, anchors = map(b.input, operands)
        return tuple(result.type for result in detect(b, boxes, scores, anchors, self.options))


class _KeepsDetection(Builder):
    @staticmethod
    def _foldable(node: Node) -> bool:
        return not isinstance(node.op, _Detect) and Builder._foldable(node)


@detect.register
def _whole(
    b: _KeepsDetection, encodings: Value, scores: Value, anchors: Value, options: DetectionOptions
) -> Detections:
    return Detections(*b.apply_all(_Detect(options), [encodings, scores, anchors]))


def with_whole_detection(graph: Graph, imported_graph: ImportedGraph) -> Graph:
    """`graph`, which was traced from `imported_graph`, with one node for each detection."""
    ports = len(imported_graph.inputs), len(imported_graph.outputs)
    detects = any(isinstance(node.op, NonMaxSuppression) for node in graph.nodes)
    if not detects or ports != (len(graph.inputs), len(graph.outputs)):
        return graph
    b, tensors = _KeepsDetection(), dict(imported_graph.constants)
    tensors.update((port.key, b.input(x.type)) for port, x in zip(imported_graph.inputs, graph.inputs, strict=True))
    for layer in imported_graph.layers:
        layer.trace(b, tensors)
    return b.graph(b.convert(tensors[port.key], port.spec.storage) for port in imported_graph.outputs)


@rule(_Detect, None)
def _detection(net: Exporter, node: Node, boxes: Tensor, scores: Tensor, anchors: Tensor) -> Sequence[Tensor]:
    assert isinstance(node.op, _Detect)
    options = node.op.options
    if scores.shape[0] != 1:
        raise lacking("detection in a batch of images")
    if boxes.shape[2] > 4:
        boxes = net.slice(boxes, (0, 0, 0), (*boxes.shape[:2], 4))
    if scores.shape[2] == options.num_classes:  # Arm NN always drops a background class
        scores = net.pad(scores, ((0, 0), (0, 0), (1, 0)))
    return net.layers(layers.DetectionPostProcess.of(options), boxes, scores, anchors)
