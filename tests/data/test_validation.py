import shutil

from d2agri.data.dataset import read_dataset
from d2agri.data.splits import assign_splits
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene, save_scene
from d2agri.data.validation import find_dataset_warnings, group_duplicate_images


def write_scene(path, seed, objects=None):
    """Write a 64 x 64 image with Labelme labels. By default it has one nut, whose position depends on `seed`."""
    objects = objects or [SyntheticObject("nut", 20 + seed, 30, 20, 10)]
    save_scene(path, *draw_scene(objects, 64, 64, seed))


def test_find_dataset_warnings_reports_each_kind_of_problem(tmp_path):
    objects = [
        SyntheticObject("0,10", 20, 20, 20, 9),
        SyntheticObject("0.1", 20, 20, 20, 9),
        SyntheticObject("0.1", 50, 50, 2, 2),
    ]
    write_scene(tmp_path / "train/a.png", 0, objects)
    shutil.copytree(tmp_path / "train", tmp_path / "val")
    # The messages are keys in the output of `check --json`, so they are compared exactly.
    expected = {
        "Class names are nearly the same; --rename merges them": ["'0,10' and '0.1'"],
        "Classes have fewer than 3 objects to learn from": ["0,10", "0.1"],
        "The same photo is in two splits, which makes scores too good": ["train/a.png (train) = val/a.png (val)"],
        "Shapes are tiny, under 3 pixels across": ["train/a.png", "val/a.png"],
        "Shapes look like duplicates of another": ["train/a.png", "val/a.png"],
    }

    actual = find_dataset_warnings(read_dataset(tmp_path))

    assert actual.locations_by_message == expected


def test_find_dataset_warnings_reports_nothing_for_valid_labels(tmp_path):
    for seed in range(4):
        write_scene(tmp_path / f"{seed}.png", seed)
    dataset = assign_splits(read_dataset(tmp_path), None)

    assert find_dataset_warnings(dataset).format_lines() == []


def test_assign_splits_keeps_duplicates_together_and_rare_classes_in_training(tmp_path):
    for seed in range(10):
        write_scene(tmp_path / f"{seed}a.png", seed)
        write_scene(tmp_path / f"{seed}b.png", seed)
    write_scene(tmp_path / "rare.png", 10, [SyntheticObject("stone", 30, 30, 20, 10)])

    dataset = assign_splits(read_dataset(tmp_path), None)

    validation_names = [sample.name for sample in dataset.select_splits("val").samples]
    validation_seeds = {name[0] for name in validation_names}
    assert len(validation_names) == 4
    assert len(validation_seeds) == 2
    assert "rare.png" not in validation_names


def test_assign_splits_uses_single_image_for_both_splits_and_warns(tmp_path):
    write_scene(tmp_path / "a.png", 0)

    dataset = assign_splits(read_dataset(tmp_path), None)

    assert [sample.split for sample in dataset.samples] == ["train", "val"]
    assert "those of the training images" in dataset.warnings.format_lines()[0]


def test_group_duplicate_images_merges_groups_that_a_later_image_links(tmp_path):
    write_scene(tmp_path / "a.png", 0)
    write_scene(tmp_path / "b.png", 1)
    write_scene(tmp_path / "c.rf.1.png", 2)  # another augmented copy of c
    write_scene(tmp_path / "c.rf.2.png", 0)  # has the bytes of a.png
    assert group_duplicate_images(read_dataset(tmp_path).samples) == [[0, 2, 3], [1]]
