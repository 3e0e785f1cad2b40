"""Every exercise, as printed in its lesson: untouched, solved, and answered wrongly."""

import ast
import json
import re
import runpy
from pathlib import Path

import pytest

from ddpkit.course.grading import judge

HERE = Path(__file__).parent
LESSONS = sorted((HERE.parents[1] / "notebooks").glob("[0-9]*.ipynb"))
GRADE = re.compile(r'^grade\("(\d+\.\d+)", (\w+)\)', re.MULTILINE)
SOLUTION = re.compile(r"<summary>Solution</summary>.*?```python\n(.*?)```", re.DOTALL)


def cells(lesson):
    stored = json.loads(lesson.read_text(encoding="utf-8"))["cells"]
    return [(cell["cell_type"], "".join(cell["source"])) for cell in stored]


def exercises(lesson):
    """(number, function name, index of the exercise's cell) for each exercise."""
    return [
        (*found.groups(), index)
        for index, (kind, source) in enumerate(cells(lesson))
        if kind == "code" and (found := GRADE.search(source))
    ]


def is_definition(node):
    if isinstance(node, ast.Assign):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef)


def definitions(lesson, last_cell):
    """The imports, functions and constants that the reader has by then; nothing else runs."""
    namespace = {}
    for kind, source in cells(lesson)[: last_cell + 1]:
        if kind == "code":
            body = [node for node in ast.parse(source).body if is_definition(node)]
            exec(compile(ast.Module(body, []), lesson.name, "exec"), namespace)
    return namespace


each_exercise = pytest.mark.parametrize(
    ("lesson", "number", "name", "index"),
    [pytest.param(path, *found, id=found[0]) for path in LESSONS for found in exercises(path)],
)


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_has_three_or_more_exercises_in_order(lesson):
    numbers = [number for number, _, _ in exercises(lesson)]
    assert len(numbers) >= 3
    assert numbers == [f"{int(lesson.name[:2])}.{i + 1}" for i in range(len(numbers))]


@each_exercise
def test_untouched_is_not_attempted(lesson, number, name, index):
    assert judge(number, definitions(lesson, index)[name]).status == "not attempted"


@each_exercise
def test_printed_solution_is_correct(lesson, number, name, index):
    namespace = definitions(lesson, index)
    _, folded = cells(lesson)[index + 1]
    assert "<summary>Hint</summary>" in folded
    exec(SOLUTION.search(folded)[1], namespace)
    verdict = judge(number, namespace[name])
    assert verdict.status == "correct", verdict.reason


@each_exercise
def test_wrong_answers_are_told_how(lesson, number, name, index):
    wrong = runpy.run_path(HERE / "wrong_answers" / f"lesson_{lesson.name[:2]}.py")["WRONG"][number]
    assert wrong
    for answer, explanation in wrong:
        verdict = judge(number, answer)
        assert verdict.status == "wrong"
        assert explanation in verdict.reason
