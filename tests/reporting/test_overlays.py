import numpy as np

from d2agri.reporting.overlays import draw_caption


def test_draw_caption_renders_distinct_chinese_glyphs():
    renderings = set()
    for text in ["碎米", "整米", "??"]:
        image = np.zeros((30, 60, 3), np.uint8)
        draw_caption(image, text, x=0, y=29, font_size=20)
        renderings.add(image.tobytes())
    assert len(renderings) == 3
