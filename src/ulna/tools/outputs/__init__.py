"""What a model's outputs mean: class scores, boxes, masks or pictures. Files don't say, so shapes and values must."""
