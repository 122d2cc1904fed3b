"""The preview page."""

from progrip_blender.batch import report
from progrip_blender.batch.job import ConversionRecord


def test_render_preview_page_markup_in_names_is_escaped():
    name = '"><img src=x onerror=alert(1)>#&'
    converted = ConversionRecord(name, f"{name}.glb", "converted", notes=[name], written={f"{name}.preview.png": ""})
    html = report.render_preview_page([converted, ConversionRecord(name, name, error=name)])
    assert html.count("<img") == 1
    assert 'src="%22%3E%3Cimg%20src%3Dx%20onerror%3Dalert%281%29%3E%23%26.preview.png"' in html
