"""Writes a report's files, and replaces none but its own."""

import json

from etils import epath

from pe_jax import storage
from pe_jax.digests import sha256
from pe_jax.errors import require
from pe_jax.evaluation import plots
from pe_jax.reports import figures, formats, latex
from pe_jax.reports.layout import Report

FORMAT = 1
MANIFEST = ".pe-jax-report.json"  # the digest of each file that a report wrote


def write(report: Report, folder: epath.Path) -> None:
    """Raises before it writes anything, if a file in its way is not as an earlier report left it."""
    contents, manifest = _contents(report), folder / MANIFEST
    written = storage.read_manifest(manifest, FORMAT, "files")["files"] if manifest.exists() else {}
    is_whole = isinstance(written, dict) and all(isinstance(digests, list) for digests in written.values())
    require(is_whole, f"{manifest} is damaged: give another --out")
    present = {name: sha256((folder / name).read_bytes()) for name in contents if (folder / name).exists()}
    foreign = [name for name, digest in present.items() if digest not in written.get(name, ())]
    require(
        not foreign,
        f"{folder} has {', '.join(foreign[:4])}{' and more' * (len(foreign) > 4)}, which no report is known to have "
        "written, or which changed since. Move what is in the way, or give another --out",
    )
    # It comes first and knows both versions, so that a report that is stopped halfway can be made again.
    written |= {name: [sha256(content), present.get(name)] for name, content in contents.items()}
    listing = json.dumps({"format": FORMAT, "files": written}, indent=1) + "\n"
    storage.write_files(folder, {MANIFEST: listing.encode()} | contents)


def _contents(report: Report) -> dict[str, bytes]:
    contents: dict[str, bytes] = {}
    sections = []
    for name, grid, table in report.sections:
        if table is not None:
            figure = figures.figure(table, report.rows)
            contents |= {f"{name}.{kind}": plots.render(figure, kind) for kind in ("png", "pdf")}
        sections.append(formats.Section(grid, name, contents.get(f"{name}.png")))
        contents[f"{name}.tex"] = latex.tables(sections[-1:], []).encode()
    for suffix, text in {"md": formats.markdown, "tex": latex.tables, "html": formats.page}.items():
        contents[f"report.{suffix}"] = text(sections, report.warnings).encode()
    return contents | {"report.csv": formats.spreadsheet(report.tables).encode()}
