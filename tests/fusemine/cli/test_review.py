import http.client
import json
import re
import signal
import socket
from contextlib import closing, contextmanager
from dataclasses import replace
from urllib.parse import urlsplit

import pytest

import fusemine
from discovery.review.log_runs import log_discovery
from discovery.review.mlflow_store import Store
from discovery.review.queue import read_queue, set_tags
from fusemine.cli import rules
from fusemine.workspace import shipped
from fusemine.workspace.workspace import Workspace
from tests.discovery.gates.small import gate_on_a_small_model, rule
from tests.discovery.review.made_up import RULES, discovery, filled_store, set_tag
from tests.fusemine.running import error_of, run_json, start, write_graph

CHAINS = [("Abs", "Add"), ("Neg", "Mul"), ("Relu", "Sub"), ("Floor", "Max")]
PAYING = [rule(f"{outer}_of_{inner}".lower(), f"{outer}({inner}(x, y))") for outer, inner in CHAINS]


@pytest.fixture
def workspace(tmp_path):
    made = Workspace.at(tmp_path / "my wörk")
    made.create()
    filled_store(made.mlflow)
    return made


@pytest.mark.slow
def test_show_prints_the_page_and_keeps_names_as_text(workspace, capsys):
    shown = rules.show(workspace, RULES[0].id)
    said = capsys.readouterr().out
    for part in (
        "Fuse a pointwise kernel and another that reads its result, when that saves at least 4 KiB",
        " +-< [pointwise]  such as Sigmoid",
        "against bytes_saved, | at bytes_saved >= 4 KiB",
        "Worst case  0.80x, a loss: 8 us became 10 us",
        r"9 places in 2 models: `x` <img src=x> [red]\x1b[2J",
        "It adds 45.0%",
        "Overlaps    silu",
        "guard    bytes_saved >= 4 KiB",
    ):
        assert part in said
    assert json.loads(json.dumps(shown))["page"]["coverage_added"] == 0.45


def test_show_does_without_the_page_that_an_older_run_lacks(workspace, capsys):
    for page in workspace.mlflow.rglob("page.json"):
        page.unlink()
    assert rules.show(workspace, RULES[1].id)["page"] is None
    assert "speedup 1.50x" in capsys.readouterr().out


def test_a_busy_port_is_a_message_and_loses_no_decision(workspace):
    set_tag(Store(workspace.mlflow), RULES[0], "rejected")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        said = error_of(workspace.root, "review", "--workspace", ".", "--port", port)
    assert f"port {port}: address already in use" in said
    assert read_queue(Store(workspace.mlflow))[0].status == "rejected"


@contextmanager
def served(workspace, last_words):
    server = start(workspace.root.parent, "review", "--port", 0, FUSEMINE_WORKSPACE=str(workspace.root))
    try:
        address = next(filter(re.compile("http://").search, server.stdout)).strip()
        yield address
    finally:
        server.send_signal(signal.SIGTERM)
        out, err = server.communicate(timeout=120)
    assert (server.returncode, err) == (0, "")
    assert last_words in out
    assert urlsplit(address).hostname == "127.0.0.1"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(address).port))


@pytest.mark.slow
def test_only_the_review_s_own_pages_can_call_it(workspace):
    store = Store(workspace.mlflow)
    [run] = read_queue(store)[0].runs
    with served(workspace, "1 rejected") as address:
        own = urlsplit(address).netloc

        def answer(headers, path="runs/set-tag", **tag):
            connection = http.client.HTTPConnection(own, timeout=120)
            body = json.dumps({"run_id": run, **tag}) if tag else None
            headers = {"Content-Type": "application/json", **headers}
            connection.request("POST" if tag else "GET", f"/ajax-api/2.0/mlflow/{path}", body, headers)
            with closing(connection):
                return connection.getresponse().status

        for origin in ("http://127.0.0.1:1", "http://localhost:8000", "null"):
            assert answer({"Origin": origin}, key="review", value="approved") == 403
            assert answer({"Origin": origin}, f"runs/get?run_id={run}") == 403
        assert answer({"Sec-Fetch-Site": "same-site"}, key="review", value="approved") == 403
        assert (
            answer({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, f"runs/get?run_id={run}")
            == 200
        )
        assert read_queue(store)[0].status == "pending"
        page = {"Origin": f"http://{own}", "Sec-Fetch-Site": "same-origin"}
        assert answer(page, key="mlflow.note.content", value="another guard") == 400
        assert answer(page, key="review", value="rejected") == 200


@pytest.mark.slow
def test_the_button_approves_no_guard_but_the_one_on_the_page(workspace, tmp_path, monkeypatch):
    from tests.discovery.review.browser import chromium

    monkeypatch.setattr(shipped, "LABELS", tmp_path)
    store = Store(workspace.mlflow)
    with chromium(tmp_path / "profile") as browser, served(workspace, "1 approved, 3 pending") as address:
        browser.driver.get(address)
        browser.click(f"{row_of(RULES[0])}//a")
        browser.find("//button[.='Approve']")
        set_tags(store, read_queue(store)[0].runs, {"guard": "bytes_saved >= 1 MiB"})
        rules.list_(workspace)
        browser.click("//button[.='Approve']")
        browser.find("//*[@id='decide']/p[starts-with(., 'Nothing was approved')]")
        browser.find("//h2[contains(., 'chain_edited')]")
        browser.click("//button[.='Approve']")
        approved = browser.until(lambda: [e.rule.name for e in read_queue(store) if e.status == "approved"])
        assert approved == ["chain_edited"]


def row_of(each):
    return f"//div[@role='row'][.//a[.='{each.name}']]"


def check_the_queue(browser, in_order, *columns):
    """Also that the columns are in sight without scrolling."""
    links = "//div[@role='row']//a[contains(@href, '/runs/')]"
    browser.until(lambda: [link.text for link in browser.all(links)] == [each.name for each in in_order])
    for name in ("speedup", "coverage", "support", "precision", "gates", *columns):
        heading = browser.find(f"//div[@role='columnheader']//*[text()='{name}']")
        assert browser.is_on_first_screen(heading), name


def check_the_first_screen(browser):
    note = "//*[@class='note-editor-preview-content']"
    for text in ("Fuse a pointwise kernel", "pointwise -> pointwise if", "Worst case", "Models", "Overlaps"):
        part = browser.find(f"{note}//*[starts-with(text(), '{text}')]")
        browser.until(lambda part=part: browser.is_on_first_screen(part))
    pictures = browser.until(lambda: (found := browser.all(f"{note}//img"))[1:] and found)
    assert len(pictures) == 2
    browser.until(lambda: all(picture.get_property("naturalWidth") for picture in pictures))
    assert all(map(browser.is_on_first_screen, pictures))
    assert r"<img src=x> [red]\x1b[2J **$y$** [a](b) <code>" in browser.find(note).text
    assert [link.text for link in browser.all(f"{note}//a")] == [
        "kernel.c.txt",
        "labels.csv",
        "its discovery",
    ]


@pytest.mark.slow
def test_from_the_queue_through_single_and_bulk_approval_to_export(tmp_path):
    from selenium.webdriver import Keys

    from tests.discovery.review.browser import chromium

    workspace = Workspace.at(tmp_path / "my wörk")
    gate_on_a_small_model(workspace)
    inputs, outputs = (", ".join(f"float[64,512] {x}{n}" for x in xs for n in range(4)) for xs in ("xy", "z"))
    body = (f"t{n} = {inner}(x{n}, y{n})\nz{n} = {outer}(t{n})" for n, (outer, inner) in enumerate(CHAINS))
    write_graph(workspace.root / "small.onnxtxt", f"({inputs}) => ({outputs})", "\n".join(body))
    store, chain = Store(workspace.mlflow), RULES[0]
    by_button, by_tag, *in_bulk = PAYING
    decided_before = replace(chain, name="decided_before", guard=())
    log_discovery(store, discovery([chain, *PAYING, decided_before]))
    set_tag(store, decided_before, "REJECTED ")

    def wait_for(status, *chosen):
        browser.until(lambda: {e.status for e in read_queue(store) if e.rule in chosen} == {status})

    with chromium(tmp_path / "profile") as browser, served(workspace, "4 approved, 2 rejected") as address:
        browser.driver.get(address)
        check_the_queue(browser, [chain, *PAYING], "worst_case")
        browser.click(f"{row_of(chain)}//a")
        check_the_first_screen(browser)
        browser.click("//button[.='Reject']")
        wait_for("rejected", chain)
        assert browser.clicks == 2
        browser.find("//*[@id='decide']/p[starts-with(., 'chain is rejected.')]")
        browser.find(f"//h2[contains(., '{by_button.name}')]")
        browser.click("//button[.='Approve']")
        wait_for("approved", by_button)

        # From here on only MLflow's own controls, which a team's server has too.
        browser.find(f"//h2[contains(., '{by_tag.name}')]")
        browser.driver.execute_script("history.go(-3)")
        check_the_queue(browser, [by_tag, *in_bulk])
        browser.clicks = 0
        browser.click(f"{row_of(by_tag)}//a")
        browser.click("//button[@aria-label='Edit tags']")
        browser.click("//div[@role='dialog']//input[@role='combobox']")
        browser.type("review")
        browser.find("//*[contains(text(), 'Add tag \"review\"')]")
        browser.type(Keys.ENTER, Keys.TAB)
        browser.type(" Approved", Keys.ENTER)
        browser.click("//button[.='Save tags']")
        wait_for("approved", by_tag)
        assert browser.clicks == 4

        browser.driver.back()
        for each in in_bulk:
            browser.click(f"{row_of(each)}//div[contains(@class, 'ag-selection-checkbox')]")
        browser.click("//button[contains(., 'Add tags')]")
        browser.click("//button[contains(., 'Add new tag')]")
        browser.find("//input[@data-testid='add-new-tag-key-input']").send_keys(
            "review", Keys.TAB, "approved"
        )
        browser.click("//button[.='Add']")
        browser.click("//button[.='Save']")
        wait_for("approved", *in_bulk)

    assert run_json(tmp_path, "export", "-o", "out.rules", "--workspace", workspace.root)["rules"] == 4
    assert set(fusemine.load_rules(tmp_path / "out.rules")) == set(PAYING)
    assert {entry.tags["gates"] for entry in read_queue(store) if entry.rule in PAYING} == {"passed"}
