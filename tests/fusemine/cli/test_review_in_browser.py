"""The review, in a real browser with a laptop's screen."""

from dataclasses import replace

import pytest

import fusemine
from discovery.review.log_runs import log_discovery
from discovery.review.mlflow_store import Store
from discovery.review.queue import read_queue, set_tags
from fusemine.cli import library, rules
from fusemine.workspace import shipped
from fusemine.workspace.workspace import Workspace
from tests.discovery.gates.small import gate_on_a_small_model, rule
from tests.discovery.review.made_up import RULES, discovery, set_tag
from tests.discovery.review.servers import team_server
from tests.fusemine.cli.test_review import served, workspace
from tests.fusemine.running import run_json, write_graph

__all__ = ["workspace"]

pytestmark = pytest.mark.slow

CHAIN = RULES[0]
CHAINS = [("Abs", "Add"), ("Neg", "Mul"), ("Relu", "Sub"), ("Floor", "Max")]
PAYING = [rule(f"{outer}_of_{inner}".lower(), f"{outer}({inner}(x, y))") for outer, inner in CHAINS]
LONE = rule("lone", "Sigmoid(x)")
NOTE = "//*[@class='note-editor-preview-content']"


@pytest.fixture
def browser(tmp_path):
    from tests.discovery.review.browser import chromium

    with chromium(tmp_path / "profile") as opened:
        yield opened


def row_of(each):
    return f"//div[@role='row'][.//a[.='{each.name}']]"


def check_the_queue(browser, in_order):
    """Also that the columns are in sight without scrolling."""
    links = "//div[@role='row']//a[contains(@href, '/runs/')]"
    browser.until(lambda: [link.text for link in browser.all(links)] == [each.name for each in in_order])
    for name in ("state", "saved_ms", "already_in", "speedup", "worst_case"):
        assert browser.is_on_first_screen(browser.find(f"//div[@role='columnheader']//*[text()='{name}']")), (
            name
        )
    browser.find("//p[starts-with(., 'Ranked by saved_ms')]")


def check_on_first_screen(browser, *starts):
    for text in starts:
        browser.until(
            lambda text=text: browser.is_on_first_screen(
                browser.find(f"{NOTE}//*[starts-with(text(), '{text}')]")
            )
        )


def check_the_pictures(browser):
    pictures = browser.until(lambda: (found := browser.all(f"{NOTE}//img"))[1:] and found)
    browser.until(lambda: all(picture.get_property("naturalWidth") for picture in pictures))
    assert all(map(browser.is_on_first_screen, pictures[:2]))


def outcome(browser, *parts):
    """Waits until the quote above the page says all that."""
    quote = browser.find(f"{NOTE}//blockquote[{' and '.join(f'contains(., {part!r})' for part in parts)}]")
    assert browser.is_on_first_screen(quote)


def set_with_mlflow(browser, value):
    from selenium.webdriver import Keys

    browser.click("//button[@aria-label='Edit tags']")
    browser.click("//div[@role='dialog']//input[@role='combobox']")
    browser.type("review")
    browser.find("//*[contains(text(), 'Add tag \"review\"')]")
    browser.type(Keys.ENTER, Keys.TAB)
    browser.type(value, Keys.ENTER)
    browser.click("//button[.='Save tags']")


def test_from_the_queue_through_single_and_bulk_approval_to_export(tmp_path, browser):
    from selenium.webdriver import Keys

    workspace = Workspace.at(tmp_path / "my wörk")
    gate_on_a_small_model(workspace)
    inputs, outputs = (", ".join(f"float[64,512] {x}{n}" for x in xs for n in range(4)) for xs in ("xy", "z"))
    body = (f"t{n} = {inner}(x{n}, y{n})\nz{n} = {outer}(t{n})" for n, (outer, inner) in enumerate(CHAINS))
    write_graph(workspace.root / "small.onnxtxt", f"({inputs}) => ({outputs})", "\n".join(body))
    store, (by_button, *in_bulk) = Store(workspace.mlflow), PAYING
    log_discovery(store, discovery([LONE, *PAYING, CHAIN]))

    with served(workspace, "4 approved, 1 pending, 1 rejected") as address:
        browser.driver.get(address)
        check_the_queue(browser, [CHAIN, *PAYING])
        browser.click(f"{row_of(CHAIN)}//a")
        check_on_first_screen(
            browser, "○ Pending", "Fuse a pointwise kernel", "Gain", "Worst case", "Already in"
        )
        check_the_pictures(browser)
        assert r"<img src=x> [red]\x1b[2J **$y$** [a](b) <code>" in browser.find(NOTE).text
        assert [link.text for link in browser.all(f"{NOTE}//a")] == [
            *("body.c.txt", "kernel.c.txt", "labels.csv", "rule.txt", "its discovery")
        ]
        browser.find("//input[@name='reason']").send_keys("too <b>wide")
        browser.click("//button[.='Reject']")
        outcome(browser, "✖ Rejected", "library version 1", "too <b>wide")
        browser.click("//button[.='Next']")
        browser.find(f"//h2[contains(., '{by_button.name}')]")
        browser.click("//button[.='Approve']")
        outcome(browser, "✔ Approved", "since version 2", "regression gate: passed", "coverage gate: passed")

        browser.driver.get(address)
        check_the_queue(browser, [CHAIN, *PAYING])
        rows = [row_of(each) for each in (CHAIN, by_button, in_bulk[0])]
        browser.until(
            lambda: len({browser.find(row).value_of_css_property("background-color") for row in rows}) == 3
        )
        for each in in_bulk:
            browser.click(f"{row_of(each)}//div[contains(@class, 'ag-selection-checkbox')]")
        browser.click("//button[contains(., 'Add tags')]")
        browser.click("//button[contains(., 'Add new tag')]")
        browser.find("//input[@data-testid='add-new-tag-key-input']").send_keys(
            "review", Keys.TAB, "approved"
        )
        browser.click("//button[.='Add']")
        browser.click("//button[.='Save']")
        browser.until(lambda: {e.tags["gates"] for e in read_queue(store) if e.rule in PAYING} == {"passed"})

        browser.driver.get(address.replace("Key=review", "Key=single"))
        check_the_queue(browser, [LONE])

    assert run_json(tmp_path, "export", "-o", "out.rules", "--workspace", workspace.root)["rules"] == 4
    assert set(fusemine.load_rules(tmp_path / "out.rules")) == set(PAYING)
    assert library.log(workspace)[0]["why"] == "too <b>wide"


def test_a_failed_gate_a_cuda_rule_and_the_discovery_s_own_page(tmp_path, browser):
    workspace = Workspace.at(tmp_path / "ws")
    gate_on_a_small_model(workspace)
    idle, cuda = rule("idle", "Cos(Floor(Sin(x)))"), replace(CHAIN, name="on_gpu", target="cuda")
    log_discovery(Store(workspace.mlflow), discovery([idle]))
    log_discovery(Store(workspace.mlflow), discovery([cuda], target="cuda"))

    with served(workspace, "1 approved, 1 pending") as address:
        browser.driver.get(address)
        browser.click(f"{row_of(cuda)}//a")
        check_on_first_screen(browser, "○ Pending", "Gain", "Worst case", "Already in")
        check_the_pictures(browser)
        said = browser.find(NOTE).text
        assert all(part in said for part in ("(cuda)", "registers 24", "body.cu.txt", "a_gate and a_mul"))
        body = browser.find(f"{NOTE}//pre").text
        assert "__global__" in body and "#define" not in body
        own_page = browser.find(f"{NOTE}//a[.='its discovery']").get_attribute("href")

        browser.click("//button[.='Next']")
        browser.find("//h2[contains(., 'idle')]")
        browser.click("//button[.='Approve']")
        outcome(browser, "⚠ Held back", "not in the library", "coverage gate: failed", "it adds nothing")
        assert browser.find("//button[.='Approve']") and not workspace.library.exists()

        browser.driver.get(own_page)
        check_on_first_screen(browser, "Found", "How well it decides", "on_gpu")
        check_the_pictures(browser)
        assert all(map(browser.is_on_first_screen, browser.all(f"{NOTE}//img")))


def test_on_a_team_s_server_mlflow_s_own_controls_decide(tmp_path, browser, monkeypatch):
    monkeypatch.setattr(shipped, "LABELS", tmp_path)
    workspace = Workspace.at(tmp_path / "ws")
    gate_on_a_small_model(workspace)
    with team_server(tmp_path / "server") as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
        store = Store(workspace.mlflow)
        log_discovery(store, discovery([LONE, PAYING[0], CHAIN]))
        address = run_json(tmp_path, "review", "--workspace", workspace.root, MLFLOW_TRACKING_URI=server)[
            "url"
        ]
        browser.driver.get(f"{server}/health")
        browser.until(lambda: browser.driver.current_url.endswith("/health") and browser.all("//body"))
        browser.driver.execute_script("localStorage['mlflow.assistant.fab.autoOpenedOnFirstLoad_v1'] = true")
        browser.driver.get(address)
        check_the_queue(browser, [CHAIN, PAYING[0]])
        browser.click(f"{row_of(CHAIN)}//a")
        fold = browser.find("//*[@data-testid='truncation-gradient']").rect
        for text in ("○ Pending", "0.04 ms", "0.80x", "Fuse a pointwise kernel"):
            box = browser.find(f"{NOTE}//strong[starts-with(., '{text}')]").rect
            assert box["y"] + box["height"] <= fold["y"] + fold["height"], text
        browser.click("//*[@data-testid='show-comment-toggle']")
        check_the_pictures(browser)

        set_tag(store, CHAIN, "REJECTED ")
        browser.driver.back()
        browser.click(f"{row_of(PAYING[0])}//a")
        browser.find(f"//h2[contains(., '{PAYING[0].name}')]")
        set_with_mlflow(browser, " Approved")
        browser.until(lambda: [e.status for e in read_queue(store)] == ["rejected", "approved", "pending"])
        assert fusemine.load_rules(workspace=workspace.root) == [PAYING[0]]
        browser.driver.refresh()
        browser.find(f"{NOTE}//blockquote[contains(., 'since version 2')]")
        browser.driver.get(address)
        for state in ("✖ rejected", "✔ approved"):
            browser.find(f"//div[@role='gridcell'][.='{state}']")


def test_the_button_approves_no_guard_but_the_one_on_the_page(workspace, tmp_path, monkeypatch, browser):
    monkeypatch.setattr(shipped, "LABELS", tmp_path)
    store = Store(workspace.mlflow)
    with served(workspace, "1 approved, 3 pending") as address:
        browser.driver.get(address)
        browser.click(f"{row_of(CHAIN)}//a")
        browser.find("//button[.='Approve']")
        set_tags(store, read_queue(store)[0].runs, {"guard": "bytes_saved >= 1 MiB"})
        rules.list_(workspace)
        browser.click("//button[.='Approve']")
        browser.find("//*[@id='decide']/p[starts-with(., 'Nothing was approved')]")
        browser.find("//h2[contains(., 'chain_edited')]")
        browser.click("//button[.='Approve']")
        approved = browser.until(lambda: [e.rule.name for e in read_queue(store) if e.status == "approved"])
        assert approved == ["chain_edited"]
