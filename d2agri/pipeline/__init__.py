"""The path from an input to its result, and from the results of a run to the verdict on its lot.

decode -> detect -> classify -> calibrate -> measure -> grade -> ImageResult -> journal -> aggregate
"""
