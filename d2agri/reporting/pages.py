"""Renders self-contained HTML pages, which embed their images and scripts and need no network."""

import base64
import re
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from d2agri.data.resize import scale_image_size
from d2agri.io.images import encode_image, resize_image
from d2agri.reporting.columns import MAX_DECIMAL_COUNT, format_table
from d2agri.utils.filesystem import write_text

JPEG_QUALITY = 80
JPEG_BLOCK_SIZE = 16
# The factor by which an embedded image may exceed its size budget.
BUDGET_TOLERANCE = 1.2
# Limits on the longer side of an embedded image, in pixels. Browsers reject much larger images.
MIN_IMAGE_SIZE = 96
MAX_IMAGE_SIZE = 16_000
MIN_BIN_COUNT = 5
MAX_BIN_COUNT = 40
SCRIPT_IMPORT_PATTERN = re.compile(r'from "d2agri/(.+)";')


def format_value(value: Any) -> str:
    """Format a value for display. A float has one decimal or, below 10, three significant digits."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"
    return str(value)


def _to_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _estimate_jpeg_bytes(image: np.ndarray) -> float:
    """Extrapolate the encoded size from every tenth row of JPEG blocks."""
    height = len(image)
    is_sampled = np.arange(height) % (10 * JPEG_BLOCK_SIZE) < JPEG_BLOCK_SIZE
    sampled_rows = image[is_sampled]
    return len(encode_image(sampled_rows, quality=JPEG_QUALITY)) * height / len(sampled_rows)


def embed_image(image: np.ndarray, max_bytes: int) -> dict[str, Any]:
    """Encode an image as a JPEG data URL, downscaled to fit a size budget.

    Args:
        image: (H, W, 3) BGR.
        max_bytes: the approximate limit on the JPEG's size. Downscaling stops at `MIN_IMAGE_SIZE`.

    Returns:
        The `url`, the original `width` and `height`, and the scale factor as `share`. Journals store these keys.
    """
    height, width = image.shape[:2]
    budget_scale_factor = (max_bytes / _estimate_jpeg_bytes(image)) ** 0.5
    scale_factor = min(budget_scale_factor, MAX_IMAGE_SIZE / max(height, width), 1)
    while True:
        resized_image = resize_image(image, *scale_image_size(height, width, scale_factor))
        jpeg = encode_image(resized_image, quality=JPEG_QUALITY)
        if len(jpeg) <= BUDGET_TOLERANCE * max_bytes or max(resized_image.shape) <= MIN_IMAGE_SIZE:
            return {"url": _to_data_url("image/jpeg", jpeg), "width": width, "height": height, "share": scale_factor}
        scale_factor *= 0.9 * (max_bytes / len(jpeg)) ** 0.5


def build_histogram(title: str, values: np.ndarray) -> dict[str, Any]:
    """Build the template variables of a histogram.

    Args:
        title: its heading.
        values: (N,), with N > 0.

    Returns:
        The `title`, the B bin `counts`, the B + 1 labels of the bin `edges`, and the label of the axis's `middle`.
    """
    min_value = values.min()
    max_value = values.max()
    if max_value - min_value > 1e-6 * abs(max_value):
        value_range = (min_value, max_value)
    else:
        value_range = (min_value - 0.5, max_value + 0.5)
    bin_count = int(np.clip(2 * len(values) ** 0.5, MIN_BIN_COUNT, MAX_BIN_COUNT))
    counts, edges = np.histogram(values, bin_count, value_range)

    # The labels resolve two significant digits of the bin width.
    bin_width = edges[1] - edges[0]
    decimal_count = int(np.clip(np.ceil(-np.log10(bin_width)) + 1, 0, MAX_DECIMAL_COUNT))
    return {
        "title": title,
        "counts": counts.tolist(),
        "edges": [f"{edge:.{decimal_count}f}" for edge in edges],
        "middle": f"{edges.mean():.{decimal_count}f}",
    }


def build_line_chart(
    title: str, x_label: str, series: Mapping[str, tuple[Sequence[float], Sequence[float]]]
) -> dict[str, Any]:
    """Build the template variables of a line chart whose axes start at 0.

    Args:
        title: its heading.
        x_label: the label of the x axis.
        series: the x values and the y values of each line, by its name.

    Returns:
        The `title`, the `x_label`, the upper limits of the axes, and the points of the `lines` as fractions of those.
    """
    x_max = max(max(x_values, default=0) for x_values, _ in series.values()) or 1
    y_max = max(max(y_values, default=0) for _, y_values in series.values()) or 1
    lines = {}
    for name, (x_values, y_values) in series.items():
        lines[name] = [(x / x_max, y / y_max) for x, y in zip(x_values, y_values, strict=True)]
    return {"title": title, "x_label": x_label, "x_max": x_max, "y_max": y_max, "lines": lines}


def _read_source(environment: Environment, name: str) -> Markup:
    """Read a file of the template directories, without rendering or escaping it."""
    assert environment.loader is not None
    source, _, _ = environment.loader.get_source(environment, name)
    return Markup(source)


def _build_import_map(environment: Environment, entry_script: str) -> dict[str, dict[str, str]]:
    """Map a script and its transitive imports to data URLs, so that ES modules fit in one file without a bundler."""
    imports = {}
    pending_scripts = [entry_script]
    while pending_scripts:
        script = pending_scripts.pop()
        specifier = f"d2agri/{script}"
        if specifier in imports:
            continue
        source = _read_source(environment, f"scripts/{script}")
        imports[specifier] = _to_data_url("text/javascript", f"{source}//# sourceURL={specifier}".encode())
        pending_scripts += SCRIPT_IMPORT_PATTERN.findall(source)
    return {"imports": imports}


@cache
def _create_environment(package: str) -> Environment:
    loader = ChoiceLoader([PackageLoader(package), PackageLoader("d2agri.reporting")])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["show"] = format_value
    environment.globals["source"] = partial(_read_source, environment)
    environment.globals["import_map"] = partial(_build_import_map, environment)
    environment.globals["as_table"] = format_table
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "default": np.generic.item}
    return environment


def render_page(template_name: str, package: str = "d2agri.reporting", **context: Any) -> str:
    """Render a Jinja template to HTML.

    Args:
        template_name: a file in a `templates` directory.
        package: its templates are searched before those of `d2agri.reporting`.
        context: the template variables.
    """
    return _create_environment(package).get_template(template_name).render(**context)


def write_page(path: Path, template_name: str, **context: Any) -> None:
    """Render a template of `d2agri.reporting`, and write it to `path` atomically."""
    write_text(path, render_page(template_name, **context))
