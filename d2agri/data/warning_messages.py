"""The warnings that reading and validating a dataset can produce.

`d2agri check --json` uses these messages as the keys of `findings`, so their wording is part of the public interface.
"""

# Locating labels and images
UNKNOWN_LABEL_FORMAT = "Files in no known label format were not read"
PREDICTIONS_IGNORED = "Predictions are read as labels only when DATA is their file"
UNLABELED_IMAGE = "Photos without a label file are left out"
CONFLICTING_SPLITS = "Photos listed in two splits count as {split} only"
UNKNOWN_RENAMED_CLASS = "Classes to rename or drop were not found"

# Individual formats
OPEN_SHAPE = "Points and lines enclose nothing and are not objects"
MISSING_YOLO_CLASS_NAMES = "No classes.txt or data.yaml was found, so classes are named by number"
REDUNDANT_LABEL_IMAGE = "Label images of photos that have another label file were not read"
BINARY_LABEL_IMAGE = "Label images with one number are split into their separate pieces"
DISCONNECTED_INSTANCE = "Separate pieces with the same number are one object, not a class"

# Mapping annotations onto images
AMBIGUOUS_YOLO_ORIENTATION = (
    "YOLO labels on EXIF-turned photos are read as upright; if they miss their objects, use --yolo-unturned"
)
LABELS_SCALED = "Labels were scaled, because their photo was resized after labelling"
LABELS_ROTATED = "Labels were turned, because they were drawn without the photo's EXIF rotation"
EMPTY_SHAPE = "Shapes with no area inside their photo are not objects"
CROWD_REGION = "Crowd regions are not objects"

# Validation
SIMILAR_CLASS_NAMES = "Class names are nearly the same; --rename merges them"
RARE_CLASS = "Classes have fewer than {min_count} objects to learn from"
SPLIT_LEAKAGE = "The same photo is in two splits, which makes scores too good"
TINY_SHAPE = "Shapes are tiny, under {min_size} pixels across"
DUPLICATE_SHAPE = "Shapes look like duplicates of another"
