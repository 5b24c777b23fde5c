import json

from d2agri.data.dataset import read_dataset
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.io.images import write_image


def test_read_dataset_matches_composed_file_name_to_decomposed_image(tmp_path):
    image, _ = draw_scene([SyntheticObject("bean", 30, 30, 20, 10)], 64, 64)
    write_image(tmp_path / "cafe\u0301.png", image)
    coco_labels = {
        "images": [{"id": 1, "file_name": "caf\u00e9.png", "width": 64, "height": 64}],
        "categories": [{"id": 1, "name": "bean"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [20, 25, 20, 10]}],
    }
    (tmp_path / "labels.json").write_text(json.dumps(coco_labels))
    assert [sample.labels.names for sample in read_dataset(tmp_path).samples] == [["bean"]]
