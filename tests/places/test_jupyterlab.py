"""`ddpkit lab`, as a server and in a real browser."""

import http.client
import json
import re
from urllib.parse import urlsplit

import pytest

from ddpkit.course.lessons import lessons


@pytest.mark.system
@pytest.mark.lab
def test_the_lessons_are_served_only_with_the_token(start_lab, tmp_path):
    with start_lab(tmp_path) as address:
        url = urlsplit(address)
        assert url.path == f"/lab/tree/{lessons()[0].name}"
        server = http.client.HTTPConnection(url.netloc, timeout=60)
        server.request("GET", f"/api/contents?{url.query}")
        served = {file["name"] for file in json.load(server.getresponse())["content"]}
        assert served == {lesson.name for lesson in lessons()}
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
        verdicts.first.wait_for()

        choose(page, "Edit", "Clear Outputs of All Cells")
        verdicts.first.wait_for(state="detached")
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

        page.locator("summary", has_text="Solution").first.click()
        solution = page.locator("details[open] code", has_text="return").inner_text()
        fill_in(page, exercise, solution.strip().splitlines()[-1].strip())
        exercise.get_by_text("Exercise 1.1: correct.").wait_for()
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
