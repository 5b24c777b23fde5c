import zipfile

import openpyxl
import pytest
import xlsxwriter

from d2agri import InputError
from d2agri.io.sample_table import SampleTableEntry, read_sample_table
from d2agri.pipeline.samples import SamplePlan


def read_table_text(directory, text):
    path = directory / "weights.csv"
    path.write_text(text, encoding="utf-8")
    return read_sample_table(path)


def get_weights(entries):
    return {name: entry.weight_g for name, entry in entries.items()}


@pytest.mark.parametrize(
    "text",
    [
        "sample,weight_g\nA,1.25\nB,1250\n",
        "\ufeffSample;Weight (g)\r\nA;1,25\r\n;\r\nB;1250\r\n",
        "sep=;\nTrial 2027\n\n;sample ;weight_g;\n;A; 1.25 g;\n;B;1.25E3;",
        "sample;weight_g\nA;1,25\nB;1.250,00\nTotal;1 251,25",
        'weight_g\tsample\n"1,25"\tA\n1250.\tB',
    ],
)
def test_read_sample_table_parses_weights_in_common_csv_dialects(tmp_path, text):
    assert get_weights(read_table_text(tmp_path, text)) == {"A": 1.25, "B": 1250}


def test_read_sample_table_merges_rows_of_one_sample(tmp_path):
    text = "sample,photo,region,weight_g,variety\nA,a.png,,,Basmati\nA,b.png,left,2.5,Other\n"
    expected = SampleTableEntry([("a.png", ""), ("b.png", "left")], 2.5, {"variety": "Basmati"})

    assert read_table_text(tmp_path, text) == {"A": expected}


def test_read_sample_table_selects_sheet_with_sample_column(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet()
    for row in (["Harvest"], [], ["Sample", "Weight [g]"], [7, 25.123], ["008", "3,5"]):
        sheet.append(row)
    workbook.save(tmp_path / "a.xlsx")

    assert get_weights(read_sample_table(tmp_path / "a.xlsx")) == {"7": 25.123, "008": 3.5}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("name,weight_g\nA,1", "needs a column headed `sample`"),
        ("sample,weight_g,mass_g\nA,1,1", "duplicate column 'weight_g'"),
        ("sample,weight\nA,1", "rename it weight_g"),
        ("sample,1000 grain weight (g)\nA,1", "'1000 grain weight"),
        ("sample,Dry wt (g),Fresh wt (g)\nA,1,2", "'Dry wt .* or 'Fresh wt"),
        ("sample,Net weight (g),Total weight (kg)\nA,1,2", "'Net weight .* or 'Total weight"),
        ("sample,Probengewicht\nA,1", "'Probengewicht'"),
        ("sample,Amount [g]\nA,1", "'Amount"),
        ("sample,weight_g\n", "no rows below its headings"),
        ("sample,weight_g,\nA,1,5", "row 2: more cells"),
        ("sample,weight_g,note\nA,1,5,", "row 2: more cells"),
        ("sample;weight_g\nA;1.250\nB;980", "row 2: the weight 1.250 may have .* 1250 or as 1.2500"),
        ("sample\tweight_g\nA\t1.250", "decimals or thousands"),
        ("sample,weight_g\nA,1.250\nB,980", "decimals or thousands"),
        ("sample;weight_g\nA;1.250\nB;2.5\nC;2,5", "decimals or thousands"),
        ("sample,weight_g\nA,#N/A", "weight_g is the error #N/A"),
        ("sample;weight_g\n#BEZUG!;1", "sample is the error #BEZUG!"),
        ("sample,weight_g\nA,1 stone", "not a plain number"),
        ("sample,weight_g\nA,1,5", "row 2: more cells"),
        ('sample,weight_g\nA,"1,250"', "decimals or thousands"),
        ("sample;weight_g\nA;2,5\nB;1.250", "row 3: the weight 1.250 may have"),
        ("sample,weight_g\nA,-1", "not a plain number"),
        ("sample,weight_g\nA,0", "above 0"),
        ("sample,weight_g\nA,1\nA,2", "two weights"),
        ("sample,weight_g\n,1", "no name"),
    ],
)
def test_read_sample_table_rejects_invalid_or_ambiguous_table(tmp_path, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_table_text(tmp_path, text)


@pytest.mark.parametrize(
    ("heading", "cell", "expected_weight_g"),
    [
        ("Sample weight (g)", "25", 25),
        ("NetWeight_g", "25", 25),
        ("Wt. in grams", "25", 25),
        ("grams", "25", 25),
        ("Gewicht [g]", "25", 25),
        ("重量\uff08克\uff09", "25", 25),
        ("weight_kg", "0.0251", 25.1),
        ("Mass/mg", "25100", 25.1),
        ("Weight (oz)", "16", 453.59237),
        ("weight_lb", "1", 453.59237),
        ("weight_g", "1.2 kg", 1200),
        ("weight_kg", "25 g", 25),
        ("weight_g", "1\u2019250", 1250),
        ("weight_g", "1\u202f250", 1250),
        ("weight_g", "25.123", 25.123),
        ("Protein (g/kg)", "25", None),
        ("Mg", "25", None),
    ],
)
def test_read_sample_table_converts_weight_to_grams(tmp_path, heading, cell, expected_weight_g):
    assert get_weights(read_table_text(tmp_path, f"sample,{heading}\nA,{cell}")) == {"A": expected_weight_g}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sample;weight_g\nA;1.250\nB;0.980", {"A": 1.25, "B": 0.98}),
        ("sample;weight_g\nA;1,250\nB;2,5", {"A": 1.25, "B": 2.5}),
        ("sample,weight_g\nA,125.125\nB,130", {"A": 125.125, "B": 130}),
        ("sample,Tare weight (g),Net weight (g)\nA,3,25", {"A": 25}),
        ("sample,weight_g,Total weight (kg)\nA,25,3", {"A": 25}),
        ("sample,weight_g\ncaf\u00e9 1,\ncafe\u0301\u00a01,25", {"caf\u00e9 1": 25}),
    ],
)
def test_read_sample_table_resolves_weight_from_other_cells(tmp_path, text, expected):
    assert get_weights(read_table_text(tmp_path, text)) == expected


def write_xlsx(path, weight_by_sheet, hidden_sheet, active_sheet):
    workbook = openpyxl.Workbook()
    workbook.active.title = "notes"
    for name, weight in weight_by_sheet.items():
        sheet = workbook.create_sheet(name)
        sheet.append(["sample", "weight_g"])
        sheet.append(["A", weight])
        sheet.sheet_state = "hidden" if name == hidden_sheet else "visible"
    workbook.active = workbook[active_sheet]
    workbook.save(path)


def format_ods_cell(value):
    """Return the XML of a cell as LibreOffice writes it, or as a library does for a formula."""
    if isinstance(value, int):
        return f'<table:table-cell office:value-type="float" office:value="{value}"/>'
    if value.startswith("="):
        return f'<table:table-cell table:formula="of:{value}"/>'
    attributes = 'office:value-type="string"'
    if value.startswith("#"):
        attributes += ' table:formula="of:=1/0" office:string-value="" calcext:value-type="error"'
    return f"<table:table-cell {attributes}><text:p>{value}</text:p></table:table-cell>"


def write_ods(path, weight_by_sheet, hidden_sheet, active_sheet):
    prefixes = ("office", "table", "text", "style", "config")
    namespaces = " ".join(f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in prefixes)
    namespaces += ' xmlns:calcext="urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0"'
    tables = ""
    for name, weight in weight_by_sheet.items():
        tables += f'<table:table table:name="{name}" table:style-name="{"hidden" if name == hidden_sheet else "ta1"}">'
        for row in (["sample", "weight_g"], ["A", weight]):
            tables += f"<table:table-row>{''.join(map(format_ods_cell, row))}</table:table-row>"
        tables += "</table:table>"
    content = (
        '<office:automatic-styles><style:style style:name="hidden" style:family="table">'
        '<style:table-properties table:display="false"/></style:style></office:automatic-styles>'
        f"<office:body><office:spreadsheet>{tables}</office:spreadsheet></office:body>"
    )
    settings = f'<config:config-item config:name="ActiveTable">{active_sheet}</config:config-item>'
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        for name, xml in {"content": content, "settings": settings}.items():
            archive.writestr(f"{name}.xml", f"<office:document-{name} {namespaces}>{xml}</office:document-{name}>")


@pytest.fixture(params=[(".xlsx", write_xlsx), (".ods", write_ods)], ids=["xlsx", "ods"])
def read_workbook(request, tmp_path):
    """Return a function that writes one table of the sample A per sheet, and reads the workbook's weights."""
    suffix, write_workbook = request.param

    def write_and_read(weight_by_sheet, hidden_sheet=None, active_sheet="notes"):
        path = tmp_path / f"weights{suffix}"
        write_workbook(path, weight_by_sheet, hidden_sheet, active_sheet)
        return get_weights(read_sample_table(path))

    return write_and_read


@pytest.mark.parametrize("options", [{"hidden_sheet": "old"}, {"active_sheet": "new"}], ids=["hidden", "inactive"])
def test_read_sample_table_ignores_hidden_and_inactive_sheets(read_workbook, options):
    assert read_workbook({"old": 10, "new": 25}, **options) == {"A": 25}


@pytest.mark.parametrize(
    ("weight_by_sheet", "expected_message"),
    [
        ({"a": 10, "b": 25}, "the sheets 'a' and 'b' have different sample tables"),
        ({"hidden": 10}, "only the hidden sheet 'hidden'"),
        ({"a": "#REF!"}, "sheet 'a', row 2: weight_g is .*error"),
        ({"a": "=20+5"}, "sheet 'a', row 2: weight_g is a formula without a result"),
        ({"a": "1.250"}, "decimals or thousands"),
    ],
)
def test_read_sample_table_rejects_invalid_or_ambiguous_workbook(read_workbook, weight_by_sheet, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_workbook(weight_by_sheet, hidden_sheet="hidden")


def test_read_sample_table_uses_stored_result_of_formula(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["sample", "weight_g"])
        sheet.write(1, 0, "A")
        sheet.write_formula(1, 1, "=20+5", value=25)

    assert get_weights(read_sample_table(tmp_path / "a.xlsx")) == {"A": 25}


@pytest.mark.parametrize(
    "table_name", ["Caf\u00e9 1", "caf\u00e9\u00a01", "caf\u00e9  1\u200b", "caf\u00e9\u3000\uff11"]
)
@pytest.mark.parametrize("lists_image", [False, True])
def test_sample_plan_matches_names_that_look_identical(table_name, lists_image):
    name = "cafe\u0301 1"
    entry = SampleTableEntry([(table_name, table_name)] if lists_image else [], weight_g=25)
    region_names = [name] if lists_image else []

    (sample,) = SamplePlan({f"{name}.jpg": ""}, region_names, {table_name: entry}).samples

    assert sample.image_names == [f"{name}.jpg"]
    assert sample.table_entry is entry
