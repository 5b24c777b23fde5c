"""Meta-architectures: complete models, from images to losses or detections."""
