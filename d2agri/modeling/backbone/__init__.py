"""Backbones, which map images to the feature maps "res2" to "res5" at strides 4 to 32."""
