"""Runs docs/tutorials/own-classes.md as written, with the clicks that it describes."""

import json
import re
import shlex
from pathlib import Path

from support import ROOT
from viewer_support import ViewerPage, launch_chromium, run_viewer_thread, user_directories  # noqa: F401

TUTORIAL = ROOT / "docs/tutorials/own-classes.md"


def correct_keratinocytes(browser, results_directory):
    """Do the four steps of section 2, and return the fine-tuning command that the page shows."""
    with run_viewer_thread(results_directory) as url, ViewerPage(browser, url) as viewer:
        viewer.page.goto(url)
        viewer.page.locator("#inputs a").click()
        viewer.wait_until_idle()
        viewer.page.get_by_label("New class").fill("keratinocyte")
        viewer.click_button("Add class")
        viewer.click_button("Area")
        viewer.drag_lasso((128, -5), (258, -5), (258, 133), (128, 133))
        viewer.click_button("keratinocyte")
        viewer.drag_lasso((-2, -5), (85, -5), (85, 133), (-2, 133))
        viewer.click_button("Confirm")
        assert re.search(r"include \d+ corrections: \d+ confirmed, \d+ reclassified", viewer.get_text("#count-basis"))
        return shlex.split(viewer.get_text("#finetune-command"))


def test_tutorial_yields_a_model_that_finds_the_new_class(tmp_path, run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sample").symlink_to(ROOT / "sample")
    with launch_chromium() as browser:
        for language, code in re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL.read_text("utf-8"), re.M | re.S):
            if language == "python":
                exec(code, {})
                continue
            for words in map(shlex.split, code.splitlines()):
                if words[1] == "view":
                    page_command = correct_keratinocytes(browser, Path(words[2]))
                    continue
                if words[1] == "train":
                    page_command[page_command.index("-o") + 1] = "skin/model"
                    assert words[: len(page_command)] == page_command
                outcome = run(*words[1:])
                assert outcome.status == 0, outcome.err

    assert "keratinocyte" in outcome.out
    scores = json.loads(run(*words[1:], "--json").out)
    assert scores["classes"]["keratinocyte"]["f1"] > 0.3
    assert scores["detection_f1"] > 0.8
