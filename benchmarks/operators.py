"""Times the public function of each operator against its baselines, after checking that their results agree.

    python benchmarks/operators.py [--device cuda] [--brief] [forward backward greedy fast soft batches masks]

On a GPU, the time of a small call is mostly Python overhead. The "replayed" columns are the GPU time from a CUDA graph,
which is how d2agri's inference runs the operators.
"""

import argparse
from collections.abc import Iterator

import operators_deform_conv as deform_conv
import operators_masks as masks
import operators_nms as nms
import torch
from timing import TableRow, print_table

TABLE_NAMES = ("forward", "backward", "greedy", "fast", "soft", "batches", "masks")


def build_tables(device: str, is_brief: bool) -> dict[str, tuple[str, Iterator[TableRow]]]:
    """Return the title and the rows of each table, by name. A row is measured when its iterator reaches it."""
    if not is_brief:
        layers = deform_conv.LAYERS
        nms_sizes = nms.NMS_SIZES
    elif device == "cpu":
        layers = deform_conv.BRIEF_LAYERS[:1]
        nms_sizes = nms.NMS_SIZES[1:2]
    else:
        layers = deform_conv.BRIEF_LAYERS
        nms_sizes = nms.NMS_SIZES[:5]
    return {
        "forward": ("Deformable convolution, forward", deform_conv.time_layers(layers, with_backward=False)),
        "backward": (
            "Deformable convolution, forward and backward",
            deform_conv.time_layers(layers, with_backward=True),
        ),
        "greedy": ("Greedy NMS", nms.time_greedy_nms(nms_sizes)),
        "fast": ("Fast NMS with DIoU", nms.time_fast_nms(nms_sizes)),
        "soft": ("Soft-NMS with fusion", nms.time_soft_nms()),
        "batches": ("Eight images of 2,000 boxes, the top 100 of each", nms.time_batched_nms()),
        "masks": ("Mask assembly", masks.time_mask_assembly()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=TABLE_NAMES)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--brief", action="store_true", help="fewer sizes")
    args = parser.parse_args()

    if args.device != "cpu":
        torch.set_default_device(args.device)
    torch.backends.cudnn.allow_tf32 = False
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads")
    tables = build_tables(args.device, args.brief)
    with torch.no_grad():
        for table_name in args.tables or TABLE_NAMES:
            title, rows = tables[table_name]
            torch.manual_seed(0)
            print_table(title, rows)


if __name__ == "__main__":
    main()
