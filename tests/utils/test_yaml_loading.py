import pytest
import yaml

from d2agri import InputError
from d2agri.utils.filesystem import CONFIG_DIRECTORY
from d2agri.utils.yaml_loading import MAX_DEPTH, read_settings_yaml, read_untyped_yaml

each_reader = pytest.mark.parametrize("read_yaml", [read_settings_yaml, read_untyped_yaml])


@pytest.fixture
def write_yaml(tmp_path):
    def write_file(text):
        path = tmp_path / "file.yaml"
        path.write_text(text, encoding="utf-8")
        return path

    return write_file


@each_reader
@pytest.mark.parametrize("header", ["", "%YAML 1.1\n---\n"])
def test_read_yaml_keeps_scalars_as_written(read_yaml, header, write_yaml):
    expected = ["yes", "no", "on", "true", "1e-3", "010", "0o17", "0.10", "1_000", "1:30", "2024-01-02", "=", "番茄"]
    actual = read_yaml(write_yaml(header + "".join(f"- {scalar}\n" for scalar in expected)))
    assert actual == expected


def test_only_read_settings_yaml_resolves_null(write_yaml):
    path = write_yaml("a:\nb: null\nc: ~\nd: 'null'")
    assert read_settings_yaml(path) == {"a": None, "b": None, "c": None, "d": "null"}
    assert read_untyped_yaml(path) == {"a": "", "b": "null", "c": "~", "d": "null"}


@each_reader
def test_read_yaml_returns_none_for_empty_file(read_yaml, write_yaml):
    assert read_yaml(write_yaml("# Only a comment.\n")) is None


@each_reader
def test_read_yaml_expands_aliases(read_yaml, write_yaml):
    assert read_yaml(write_yaml("a: &sizes [1, 2]\nb: *sizes")) == {"a": ["1", "2"], "b": ["1", "2"]}


@each_reader
def test_read_yaml_accepts_nesting_up_to_max_depth(read_yaml, write_yaml):
    assert read_yaml(write_yaml("[" * MAX_DEPTH + "a" + "]" * MAX_DEPTH))
    with pytest.raises(InputError, match="nested deeper than the limit of 20"):
        read_yaml(write_yaml("[" * (MAX_DEPTH + 1) + "a" + "]" * (MAX_DEPTH + 1)))


@each_reader
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", "a is given twice, on lines 1 and 3"),
        ("a: 1\nb:\n  a: 1\n  'a': 1", "a is given twice, on lines 3 and 4"),
        ("base: &base {a: 1}\nderived:\n  <<: *base\n  b: 1\n  b: 2", "b is given twice, on lines 4 and 5"),
        ("a: &cycle [*cycle]", "its aliases"),
        ("- &n0 [a]\n" + "".join(f"- &n{n + 1} [{f'*n{n}, ' * 9}]\n" for n in range(12)), "its aliases"),
        ("a: [1", "not plain YAML"),
        ("a: *undefined", "not plain YAML"),
        ("a: 1\n---\na: 2", "not plain YAML"),
        ("%YAML 1.3\n---\na: 1", "not plain YAML"),
    ],
    ids=["key", "nested key", "merge", "cycle", "expansion", "syntax", "undefined alias", "documents", "version"],
)
def test_read_yaml_rejects_invalid_document(read_yaml, text, message, write_yaml):
    with pytest.raises(InputError, match=rf"file\.yaml: {message}"):
        read_yaml(write_yaml(text))


def test_read_yaml_does_not_execute_python_tags(write_yaml, tmp_path):
    marker_path = tmp_path / "executed"
    path = write_yaml(f"a: !!python/object/apply:os.mkdir ['{marker_path}']")
    assert read_untyped_yaml(path) == {"a": [str(marker_path)]}
    with pytest.raises(InputError, match="not plain YAML"):
        read_settings_yaml(path)
    assert not marker_path.exists()


@pytest.mark.parametrize("value", ["[22, 20, 18,5]", "[18,5]", "{broken: 18,5}"])
def test_read_settings_yaml_rejects_decimal_comma(value, write_yaml):
    path = write_yaml(f"job: pecan\nlimits: {value}")
    with pytest.raises(InputError, match="line 2: 18,5 looks like a decimal comma"):
        read_settings_yaml(path)
    assert read_untyped_yaml(path)


@pytest.mark.parametrize("value", ["[45,40,35]", "[45,40]", "[18, 5]", "[[18,5], [30,7]]"])
def test_read_settings_yaml_accepts_lists_without_spaces(value, write_yaml):
    assert read_settings_yaml(write_yaml(f"limits: {value}"))


def test_read_untyped_yaml_matches_pyyaml_on_bundled_configs():
    for path in CONFIG_DIRECTORY.rglob("*.yaml"):
        expected = yaml.load(path.read_text(encoding="utf-8"), yaml.BaseLoader)
        assert read_untyped_yaml(path) == expected, path
