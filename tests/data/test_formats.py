"""Tests of `read_dataset` on label files as annotation tools write them. Every upright image is 60 x 40 pixels."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from d2agri import InputError
from d2agri.data import annotation_loading
from d2agri.data.dataset import LabelOptions, read_dataset
from d2agri.data.formats.coco import to_coco

# One square in each representation.
SQUARE_BOX = [10, 5, 30, 25]
SQUARE_POLYGON = [[10, 5], [30, 5], [30, 25], [10, 25]]
SQUARE_RLE = {"size": [40, 60], "counts": [405, *[20] * 39, 1215]}
SQUARE_YOLO_BOX = f"0 {20 / 60} {15 / 40} {20 / 60} {20 / 40}"
SQUARE_YOLO_POLYGON = "0 " + " ".join(f"{x / 60} {y / 40}" for x, y in SQUARE_POLYGON)


def encode_jpeg(size=(60, 40), orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    buffer = io.BytesIO()
    Image.new("RGB", size).save(buffer, "JPEG", exif=exif)
    return buffer.getvalue()


JPEG = encode_jpeg()
ROTATED_JPEG = encode_jpeg((40, 60), orientation=6)


def encode_base64_png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(np.asarray(pixels, np.uint8)).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def make_shape(points=SQUARE_POLYGON, shape_type="polygon", label="nut", **fields):
    return {"label": label, "points": points, "shape_type": shape_type, **fields}


def make_labelme(*shapes, **fields):
    return {"shapes": list(shapes), "imagePath": "a.jpg", "imageHeight": 40, "imageWidth": 60, **fields}


def make_coco(*annotation_fields, file_name="a.jpg", categories=({"id": 7, "name": "nut"},)):
    default_annotation = {"image_id": "x", "category_id": 7, "bbox": [10, 5, 20, 20]}
    return {
        "images": [{"id": "x", "file_name": file_name}],
        "categories": categories,
        "annotations": [default_annotation | fields for fields in annotation_fields],
    }


def make_voc(class_name="nut", object_xml="", size_xml=""):
    box_xml = "<bndbox><xmin>10.0</xmin><xmax> 30 </xmax><ymin>5</ymin><ymax>25</ymax></bndbox>"
    return (
        f"<annotation><filename>stale</filename>{size_xml}"
        f"<object><name>{class_name}</name>{object_xml}{box_xml}</object></annotation>"
    )


@pytest.fixture
def read_files(tmp_path):
    """Return a function that writes files, given as content by name, and reads them as a dataset.

    The image a.jpg is written too, unless its content is None. Keyword arguments are those of `LabelOptions`.
    """

    def write_and_read(content_by_name, **options):
        for name, content in ({"a.jpg": JPEG} | content_by_name).items():
            if content is None:
                continue
            if isinstance(content, dict):
                content = json.dumps(content, ensure_ascii=False)
            if isinstance(content, str):
                content = content.encode()
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content)
        return read_dataset(tmp_path, LabelOptions(**options))

    return write_and_read


SINGLE_INSTANCE_CASES = {
    "labelme polygon": {"a.json": make_labelme(make_shape())},
    "labelme without shape_type": {"a.json": make_labelme(make_shape(shape_type=None))},
    "labelme rectangle with reversed corners": {"a.json": make_labelme(make_shape([[30, 25], [10, 5]], "rectangle"))},
    "labelme rectangle with four corners": {"a.json": make_labelme(make_shape(shape_type="rectangle"))},
    "labelme rotated box": {"a.json": make_labelme(make_shape(shape_type="rotation"))},
    "labelme circle": {"a.json": make_labelme(make_shape([[20, 15], [26, 23]], "circle"))},
    "labelme mask": {
        "a.json": make_labelme(make_shape([[10, 5], [29, 24]], "mask", mask=encode_base64_png(np.ones((20, 20)))))
    },
    "labelme group_id 0": {
        "a.json": make_labelme(
            make_shape(SQUARE_POLYGON[:3], group_id=0), make_shape([[10, 20], [12, 25], [10, 25]], group_id=0)
        )
    },
    "labelme points and lines": {
        "a.json": make_labelme(make_shape([[1, 1]], "point"), make_shape(shape_type="linestrip"), make_shape())
    },
    "labelme whitespace and byte order mark": {
        "a.json": "\ufeff" + json.dumps(make_labelme(make_shape(label=" nut\u3000")))
    },
    "labelme embedded image": {
        "a.jpg": None,
        "a.json": make_labelme(make_shape(), imageData=base64.b64encode(JPEG).decode()),
    },
    "labelme stale Windows path": {"labels/a.json": make_labelme(make_shape(), imagePath="E:\\old\\b.jpg")},
    "labelme renamed file": {"other.json": make_labelme(make_shape(), imagePath="C:\\x\\A.JPG")},
    "labelme with system metadata files": {
        "a.json": make_labelme(make_shape()),
        "._a.json": b"\0\5",
        "__MACOSX/a.json": b"\0",
        "Thumbs.db": b"\0",
    },
    "labelme in upright coordinates": {"a.jpg": ROTATED_JPEG, "a.json": make_labelme(make_shape())},
    "labelme in stored coordinates": {
        "a.jpg": ROTATED_JPEG,
        "a.json": make_labelme(make_shape([[5, 30], [25, 50]], "rectangle"), imageHeight=60, imageWidth=40),
    },
    "labelme with downscaled image": {
        "a.json": make_labelme(make_shape([[20, 10], [60, 50]], "rectangle"), imageHeight=80, imageWidth=120)
    },
    "voc with zero size": {"a.xml": make_voc(size_xml="<size><width>0</width><height>0</height></size>")},
    "voc with part": {"a.xml": make_voc(object_xml="<difficult>1</difficult><part><name>tip</name><bndbox/></part>")},
    "voc in utf-16": {"a.xml": ('<?xml version="1.0" encoding="UTF-16"?>' + make_voc()).encode("utf-16")},
    "coco box": {"x.json": make_coco({"segmentation": [[]]}, file_name="images\\a.jpg")},
    "coco polygons": {"x.json": make_coco({"segmentation": [[10, 5, 20, 5, 20, 9], [30, 25, 25, 25, 25, 20]]})},
    "coco crowd": {"x.json": make_coco({"segmentation": SQUARE_RLE}, {"segmentation": SQUARE_RLE, "iscrowd": 1})},
    "coco brush mask from CVAT": {
        "x.json": make_coco({"segmentation": SQUARE_RLE, "iscrowd": 1, "attributes": {"occluded": False}})
    },
    "coco supercategory from Roboflow": {
        "x.json": make_coco({}, categories=[{"id": 0, "name": "all"}, {"id": 7, "name": "nut", "supercategory": "all"}])
    },
    "two formats that agree": {"a.json": make_labelme(make_shape()), "a.xml": make_voc()},
    "predictions beside labels": {
        "a.xml": make_voc(),
        "out/predictions.json": to_coco([], [], include_scores=True) | make_coco({}, {}),
    },
    "yolo box": {"a.txt": SQUARE_YOLO_BOX + "\r\n\r\n", "classes.txt": "nut\r\n", "README.txt": "Made in 2020"},
    "yolo box with score": {"labels/a.txt": SQUARE_YOLO_BOX + " 0.9", "data.yaml": "names: {0: nut}"},
    "yolo polygon": {"a.txt": SQUARE_YOLO_POLYGON, "obj.names": "nut"},
}


@pytest.mark.parametrize("files", SINGLE_INSTANCE_CASES.values(), ids=SINGLE_INSTANCE_CASES)
def test_read_dataset_reads_same_instance_from_every_representation(read_files, files):
    dataset = read_files(files)

    (sample,) = dataset.samples
    assert dataset.class_names == ("nut",)
    assert sample.name == "a.jpg"
    assert sample.labels.names == ["nut"]
    assert sample.labels.boxes[0] == pytest.approx(SQUARE_BOX)


INVALID_CASES = [
    ({}, "no labels found"),
    ({"a.json": '{"shapes": [{"la'}, r"a\.json: invalid or truncated JSON"),
    (
        {"a.json": json.dumps(make_labelme(make_shape(label="碎米")), ensure_ascii=False).encode("gbk")},
        r"a\.json: not UTF-8",
    ),
    ({"a.json": make_labelme({"points": SQUARE_POLYGON})}, r"a\.json: the field 'label'"),
    ({"a.json": make_labelme(make_shape(label=" "))}, r"a\.json.*no class name"),
    ({"a.json": make_labelme(make_shape([[0, 0], [1e12, 0], [5, float("nan")]]))}, r"a\.json.*coordinates"),
    ({"a.json": make_labelme(make_shape(shape_type="spline"))}, r"a\.json.*spline"),
    ({"a.json": make_labelme(make_shape(), imageWidth=90)}, r"a\.json.*cropped"),
    ({"b.json": make_labelme(make_shape(), imagePath="b.jpg")}, r"b\.json: its image b\.jpg"),
    (
        {"a.jpg": None, "x/a.jpg": JPEG, "y/a.jpg": JPEG, "a.json": make_labelme(make_shape())},
        r"matches both x/a\.jpg and y/a\.jpg",
    ),
    ({"a.jpg": JPEG[:-30], "a.json": make_labelme(make_shape())}, r"a\.jpg: cannot be read"),
    ({"a.json": make_labelme(make_shape(), make_shape(label="pea")), "a.xml": make_voc()}, "conflicting labels"),
    ({"a.xml": make_voc()[:-5]}, r"a\.xml: malformed XML"),
    ({"a.xml": "<annotation><object><name>a</name></object></annotation>"}, r"a\.xml.*bndbox"),
    ({"x.json": make_coco({"category_id": 8})}, r"x\.json.*category_id 8"),
    ({"x.json": make_coco({"segmentation": SQUARE_RLE | {"counts": [5, 5]}})}, r"x\.json.*run lengths"),
    ({"a.txt": "3 .5 .5 .1 .1", "classes.txt": "nut"}, r"a\.txt, line 1: class 3"),
    ({"a.txt": SQUARE_YOLO_BOX + "\n0 20 15 20 20", "classes.txt": "nut"}, r"a\.txt, line 2.*pixels"),
    ({"a.txt": "0 0,5 0,5 0,1 0,1", "classes.txt": "nut"}, r"a\.txt, line 1"),
    ({"a.txt": SQUARE_YOLO_BOX, "data.yaml": "names: [nut]\nkpt_shape: [2, 2]"}, "keypoint"),
    ({"a.txt": SQUARE_YOLO_BOX, "data.yaml": "names: [nut"}, r"data\.yaml: not plain YAML"),
    ({"a.txt": SQUARE_YOLO_BOX, "data.yaml": "names: [nut]", "classes.txt": "pea"}, "different class names"),
]


@pytest.mark.parametrize(("files", "expected_message"), INVALID_CASES)
def test_read_dataset_rejects_invalid_labels_and_names_the_cause(read_files, files, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_files(files)


def test_read_dataset_rejects_image_above_instance_limit(read_files, monkeypatch):
    monkeypatch.setattr(annotation_loading, "MAX_INSTANCES_PER_IMAGE", 2)

    with pytest.raises(InputError, match="limit of 2 objects"):
        read_files({"a.json": make_labelme(make_shape(), make_shape(), make_shape())})


def make_nested_aliases(depth):
    """Return YAML in which each level refers nine times to the previous one."""
    lines = ["level1: &level1 [a]"]
    for level in range(2, depth + 1):
        aliases = ", ".join([f"*level{level - 1}"] * 9)
        lines.append(f"level{level}: &level{level} [{aliases}]")
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("file_name", "text", "expected_message"),
    [
        pytest.param("data.yaml", make_nested_aliases(12), "aliases", id="nested aliases"),
        pytest.param("data.yaml", "names: " + "[" * 10_000, "nested deeper", id="deep YAML"),
        pytest.param("data.yaml", "names: {0: a, 0: b}", "0 is given twice", id="duplicate key"),
        pytest.param("a.json", "[" * 1_000_000, "nested too deeply", id="deep JSON"),
    ],
)
def test_read_dataset_rejects_file_beyond_parser_limits(read_files, file_name, text, expected_message):
    with pytest.raises(InputError, match=f"{file_name}: .*{expected_message}"):
        read_files({"a.txt": SQUARE_YOLO_BOX, file_name: text})


def test_read_dataset_preserves_class_names_verbatim(read_files):
    gb2312_xml = ('<?xml version="1.0" encoding="gb2312"?>' + make_voc("破洞")).encode("gb2312")
    files = {"a.txt": SQUARE_YOLO_BOX, "data.yaml": "names: [0.10, no, Rr, rr]", "b.jpg": JPEG, "b.xml": gb2312_xml}

    assert read_files(files).class_names == ("0.10", "no", "Rr", "rr", "破洞")


def test_read_dataset_normalizes_accents_and_whitespace_in_class_names(read_files):
    content = make_labelme(make_shape(label="caf\u00e9 bean"), make_shape(label="cafe\u0301\u00a0 bean"))

    assert read_files({"a.json": content}).class_names == ("caf\u00e9 bean",)


def test_read_dataset_keeps_empty_images_and_warns_about_unlabeled_ones(read_files):
    dataset = read_files({"a.json": make_labelme(), "b.jpg": JPEG, "b.txt": "", "c.jpg": JPEG})

    assert [(sample.name, len(sample.labels)) for sample in dataset.samples] == [("a.jpg", 0), ("b.jpg", 0)]
    assert "Photos without a label file are left out (1): c.jpg" in dataset.warnings.format_lines()


def test_read_dataset_clips_boxes_and_warns_about_shapes_outside_image(read_files):
    partly_outside = make_shape([[55, 5], [55, 15]], "circle")
    fully_outside = make_shape([[70, 0], [80, 9]], "rectangle")

    dataset = read_files({"a.json": make_labelme(partly_outside, fully_outside)})

    assert dataset.samples[0].labels.boxes.tolist() == [[45, 0, 60, 15]]
    assert dataset.warnings.format_lines() == ["Shapes with no area inside their photo are not objects (1): a.jpg"]


SPLIT_LAYOUTS = {
    "split directories": {
        "train/a.jpg": JPEG,
        "train/a.xml": make_voc(),
        "valid/a.jpg": JPEG,
        "valid/a.xml": make_voc(),
    },
    "yolo directories": {
        "images/train/a.jpg": JPEG,
        "images/val/a.jpg": JPEG,
        "labels/train/a.txt": "",
        "labels/val/a.txt": "",
    },
    "darknet lists": {
        "a.jpg": JPEG,
        "b.jpg": JPEG,
        "a.txt": "",
        "b.txt": "",
        "train.txt": "x/a.jpg",
        "val.txt": "x/b.jpg",
    },
    "coco file names": {
        "train2017/a.jpg": JPEG,
        "val2017/a.jpg": JPEG,
        "annotations/instances_train2017.json": make_coco({}),
        "annotations/instances_val2017.json": make_coco({}),
    },
    "voc image sets": {
        "JPEGImages/a.jpg": JPEG,
        "JPEGImages/b.jpg": JPEG,
        "Annotations/a.xml": make_voc(),
        "Annotations/b.xml": make_voc(),
        "ImageSets/Main/train.txt": "a",
        "ImageSets/Main/val.txt": "b",
        "ImageSets/Main/trainval.txt": "a\nb",
    },
}


@pytest.mark.parametrize("files", SPLIT_LAYOUTS.values(), ids=SPLIT_LAYOUTS)
def test_read_dataset_infers_splits_from_layout(read_files, files):
    first_sample, second_sample = read_files({"a.jpg": None} | files).samples

    assert first_sample.split == "train"
    assert second_sample.split == "val"
    assert first_sample.image_source != second_sample.image_source


ROTATED_YOLO_FILES = {
    "a.jpg": ROTATED_JPEG,
    "a.txt": f"0 {15 / 40} {40 / 60} {20 / 40} {20 / 60}",  # Relative to the stored pixels.
    "classes.txt": "nut",
}


def test_read_dataset_warns_about_yolo_labels_on_image_with_exif_orientation(read_files):
    dataset = read_files(ROTATED_YOLO_FILES)

    assert "--yolo-unturned" in dataset.warnings.format_lines()[0]


def test_read_dataset_rotates_yolo_labels_with_yolo_ignore_exif(read_files):
    dataset = read_files(ROTATED_YOLO_FILES, yolo_ignore_exif=True)

    assert dataset.samples[0].labels.boxes[0] == pytest.approx(SQUARE_BOX)


def test_read_dataset_renames_merges_and_drops_classes(read_files):
    shapes = [make_shape(label=name) for name in ("0,10", "0.1", "dust", "pea")]

    dataset = read_files({"a.json": make_labelme(*shapes)}, renames={"0,10": "dime", "0.1": "dime", "dust": None})

    assert dataset.class_names == ("dime", "pea")
    assert dataset.samples[0].labels.names == ["dime", "dime", "pea"]
