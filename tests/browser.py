"""Load a page in a real browser, and inspect the result."""

import html
import os
import re
import subprocess

from conftest import find_tool
from plotly.offline import get_plotlyjs

# Text that HTML, plotly's pseudo-HTML or a template language would interpret.
MARKUP = "<b>x</b></script><img src=x onerror=\"document.title='run'\"><a href=x>%{x}&amp;{{7*7}}</a><!--$data"

CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-sync",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--enable-logging=stderr",
    "--window-size=1200,900",
    "--virtual-time-budget=5000",
]


def render_in_browser(page_path, temporary_directory):
    """Return the page's HTML after its scripts have run, without the script and style elements.

    Fail on any console message, which includes each request that the Content-Security-Policy blocks.
    """
    command = [find_tool("chromium"), *CHROMIUM_FLAGS, f"--user-data-dir={temporary_directory / 'browser'}"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    command += ["--dump-dom", page_path.as_uri()]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert [line for line in process.stderr.splitlines() if "CONSOLE" in line] == []
    elements = re.sub(r"<(script|style)\b.*?</\1>", "", process.stdout, flags=re.DOTALL)
    elements = re.sub(r'"data:image/png;base64,[^"]*"', '""', elements)  # base64 can spell any word
    assert re.findall(r".{0,60}(?:NaN|undefined|<img|<a |modebar-btn)", elements) == []
    return elements


def count_plots(elements):
    return elements.count("js-plotly-plot")


def list_plot_labels(elements):
    """Return the displayed text of each SVG text element that has no formatting."""
    return [html.unescape(text) for text in re.findall(r"<text\b[^>]*>([^<]*)</text>", elements)]


def read_page_without_plotly(page_path):
    """Return a page's text without its verbatim copy of plotly.js, whose minified names can equal short node ids."""
    return page_path.read_text().replace(get_plotlyjs(), "")
