"""Small files that stand for much, and others that no library would write."""

import io
import zipfile

import openpyxl

_NAMESPACE = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
_STRINGS = (
    '<Override PartName="/xl/sharedStrings.xml" '
    'ContentType="application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"/>'
)


def as_zip(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as archive:
        for name, member in members.items():
            archive.writestr(zipfile.ZipInfo(name), member, method)
    return content.getvalue()


def inline_row(*texts):
    return "<row>" + "".join(f'<c t="inlineStr"><is><t>{it}</t></is></c>' for it in texts) + "</row>"


def workbook_parts(rows="", strings="", *, styles=None, prolog="", before="", header=("q", "a")):
    """The parts of a workbook with this XML for the rows below its header, its shared strings and its styles."""
    openpyxl.Workbook().save(content := io.BytesIO())
    with zipfile.ZipFile(content) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    if "sharedStrings" not in parts["[Content_Types].xml"]:
        parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace("</Types>", f"{_STRINGS}</Types>")
    parts["xl/sharedStrings.xml"] = f"{prolog}<sst {_NAMESPACE}>{strings}</sst>"
    data = f"<sheetData>{inline_row(*header)}{rows}</sheetData>"
    parts["xl/worksheets/sheet1.xml"] = f"<worksheet {_NAMESPACE}>{before}{data}</worksheet>"
    if styles:
        parts["xl/styles.xml"] = parts["xl/styles.xml"].replace("</cellXfs>", f"{styles}</cellXfs>")
    return parts


def as_raw_workbook(*xml, **more):
    return as_zip(workbook_parts(*xml, **more))
