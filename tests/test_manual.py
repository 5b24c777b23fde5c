"""Checks the manual: its commands run, its links resolve, and its references match the code."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image

from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.io.images import write_image
from d2agri.issues import IssueCode
from d2agri.jobs import JOBS
from scripts.generate_reference import PAGE_GENERATORS, REFERENCE_DIRECTORY, generate_page

REPOSITORY = Path(__file__).parents[1]
PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")])
FAST_OPTIONS = {"train": ["--minutes", "0.02", "--model", "grains"], "compose": ["--scenes", "6"]}


@pytest.fixture
def tutorial_directory(two_image_dataset, tmp_path, monkeypatch):
    """The working directory, with the inputs that the README and the tutorial name."""
    monkeypatch.chdir(tmp_path)
    for directory_name in ("photos", "photos/val", "more_photos", "new_photos"):
        shutil.copytree(two_image_dataset, directory_name)
    Path("scans/007").mkdir(parents=True)
    Image.open(two_image_dataset / "0.png").save("scans/007/a.png", dpi=(300, 300))
    Path("weights.csv").write_text("sample,weight_g\n007,0.06")
    for class_name, width in (("bean", 22), ("coin", 40)):
        objects = [SyntheticObject(class_name, x, 50, 40, width, 0, (200, 200, 200)) for x in (40, 100, 160)]
        image, _ = draw_scene(objects, 100, 200)
        write_image(tmp_path / f"kinds/{class_name}/0.png", image)
    return tmp_path


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_documented_commands_succeed(page, run_cli, tutorial_directory, read_output):
    script = "".join(re.findall(r"```sh\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL))
    commands = [shlex.split(line, comments=True)[1:] for line in script.splitlines() if line.startswith("d2agri ")]
    assert len(commands) >= 4
    for command in commands:
        process = run_cli(*command, *FAST_OPTIONS.get(command[0], []))
        assert process.returncode == 0, (command, process.stderr)
    assert read_output(tutorial_directory / "out/summary.json")["photos"] == 2
    assert read_output(tutorial_directory / "lab/samples.csv")[0]["thousand_weight_g"] == "20.0"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_resolve_to_existing_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target_path = page.parent / target if target else page
        assert target_path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("file_name", PAGE_GENERATORS)
def test_reference_page_matches_code(file_name):
    actual = (REFERENCE_DIRECTORY / file_name).read_text()
    assert actual == generate_page(file_name), "Run scripts/generate_reference.py."


def test_manual_lists_every_issue_code():
    page = (REPOSITORY / "docs/measuring.md").read_text()
    assert [code for code in IssueCode if f"`{code}`" not in page] == []


def test_example_job_grades_and_aggregates(run_job, tmp_path, monkeypatch):
    page = (REPOSITORY / "docs/extending.md").read_text()
    source, default_settings = re.findall(r"```(?:python|yaml)\n(.*?)```", page, re.DOTALL)
    namespace = {"__name__": "undersize"}
    exec(source, namespace)
    monkeypatch.setitem(JOBS, "undersize", namespace["UndersizeJob"])
    monkeypatch.setattr("d2agri.jobs.build.CONFIG_DIRECTORY", tmp_path)
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/undersize.yaml").write_text(default_settings)

    seeds = [
        SyntheticObject("seed", 100 * index, 100, length, 20, 0) for index, length in enumerate([40, 60, 60, 60], 1)
    ]
    outputs = run_job("job: undersize", {"scan": seeds}, "--mm-per-px", 0.1)
    assert outputs.samples[0]["undersize_percent"] == "25.0"
    assert outputs.summary["passed"] is False
