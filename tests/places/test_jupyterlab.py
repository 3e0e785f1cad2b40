"""`ddpkit lab`, as a server and in a real browser."""

import http.client
import json
import re
from urllib.parse import urlsplit

import nbformat
import pytest

from ddpkit.course.lessons import lessons, update_copies


@pytest.mark.system
@pytest.mark.every_version
def test_the_lessons_are_served_only_with_the_token(start_lab, tmp_path):
    with start_lab(tmp_path) as address:
        url = urlsplit(address)
        assert url.path == f"/lab/tree/{lessons()[0].name}"
        server = http.client.HTTPConnection(url.netloc, timeout=60)
        server.request("GET", f"/api/contents?{url.query}")
        served = {file["name"] for file in json.load(server.getresponse())["content"]}
        assert served == {"00_progress.md", "manual", *(lesson.name for lesson in lessons())}
        server.request("GET", "/api/contents")
        assert server.getresponse().status == 403
        server.close()


@pytest.mark.places
def test_a_reader_runs_lesson_1_and_solves_an_exercise(start_lab, page, tmp_path):
    # JupyterLab draws only the cells in view, so make the window as tall as the lesson.
    page.set_viewport_size({"width": 1100, "height": 14_000})
    with start_lab(tmp_path) as address:
        page.goto(address)
        page.get_by_role("heading", name="1. One point").wait_for()
        page.get_by_text(re.compile(r"Python 3.* \| Idle")).wait_for()
        verdicts = page.locator(".jp-OutputArea-output", has_text="not attempted")
        page.locator(".jp-CodeCell", has_text='grade("1.1"').wait_for()
        assert page.locator(".jp-OutputArea-output").count() == 0

        choose(page, "Run", "Run All Cells")
        verdicts.filter(has_text="Exercise 1.3").wait_for()
        assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0
        assert page.locator("mjx-container").count() > 0
        pictures = page.locator(".jp-OutputArea-output img").all()
        assert len(pictures) >= 2
        assert all(picture.get_attribute("alt") for picture in pictures)

        exercise = page.locator(".jp-CodeCell", has_text='grade("1.1"')
        fill_in(page, exercise, "return jnp.sum(predict(params, x) - y)")
        exercise.get_by_text("Exercise 1.1: wrong.").wait_for()

        page.locator("summary", has_text="Hint").first.click()
        hint = page.locator(".jp-Cell", has=page.locator("details[open]"))
        assert "Solution" not in hint.text_content()
        assert page.locator("details pre:visible").count() == 0
        page.locator("summary", has_text="Solution").first.click()
        solution = page.locator("details[open] code", has_text="return").inner_text()
        fill_in(page, exercise, solution.strip().splitlines()[-1].strip())
        exercise.get_by_text("Exercise 1.1: correct.").wait_for()
        assert page.locator(".Toastify__toast").count() == 0  # as "Jupyter news" would be

        page.keyboard.press("Control+s")
        page.get_by_text("Saving completed").wait_for()
        page.locator(".jp-DirListing-item", has_text="00_progress.md").dblclick()
        row = page.locator(".jp-MarkdownViewer tr", has_text="1. One point").first
        row.wait_for()
        assert row.locator("td").all_inner_texts()[1:3] == ["1.1", ""]
        page.goto("about:blank")


@pytest.mark.places
@pytest.mark.parametrize(
    ("number", "title"),
    [
        ("07", "Training a GPT"),
        pytest.param("16", "Running on your GPUs and machines", marks=pytest.mark.long),
    ],
)
def test_it_opens_where_the_reader_left_off_and_links_to_the_manual(
    number, title, start_lab, page, tmp_path
):
    (copy,) = [path for path in update_copies(tmp_path).copied if path.name.startswith(number)]
    notebook = nbformat.read(copy, as_version=4)
    notebook.cells = [cell for cell in notebook.cells if "](manual/" in cell.source]
    nbformat.write(notebook, copy)
    with start_lab(tmp_path) as address:
        page.goto(address)
        page.get_by_text(re.compile(r"Python 3.* \| Idle")).wait_for()
        page.locator(".jp-Notebook a[href*='manual/']").first.click()
        page.locator(".jp-MarkdownViewer").get_by_role("heading", name=title).wait_for()
        page.goto("about:blank")


def choose(page, menu, item):
    page.get_by_role("menuitem", name=menu, exact=True).click()
    page.locator(".lm-Menu").get_by_text(item, exact=True).click()


def fill_in(page, cell, body):
    """Replace the line after the stub's docstring, and run the cell."""
    cell.locator(".cm-line").nth(2).click()
    for key in ("End", "Shift+Home"):
        page.keyboard.press(key)
    page.keyboard.insert_text(body)
    page.keyboard.press("Shift+Enter")
