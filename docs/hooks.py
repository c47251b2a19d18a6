"""Make the README the manual's first page."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme = (Path(config.config_file_path).parent / "README.md").read_text("utf-8")
    # The site holds only docs/, so a link to another file of the repository keeps just its text.
    readme = re.sub(r"\[([^\[\]]+)\]\((?!docs/|https?:|#)[^)]+\)", r"\1", readme)
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    return files
