"""The web page in Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import vidray
from support.client import QUESTIONS
from support.serving import run_local_service
from support.serving_inputs import create_indexed_store, write_textured_video
from support.web import create_response, run_web_server

HTML_MARKUP = "<img src=x onerror=document.title='run'>"
CHROMIUM_OFFLINE_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium_path := shutil.which("chromium")):
        pytest.skip("chromium is not on the path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium_path, args=CHROMIUM_OFFLINE_ARGUMENTS
        )


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, page_errors, requested_urls = context.new_page(), [], []
        page.on("pageerror", lambda error: page_errors.append(error))
        page.on("request", lambda request: requested_urls.append(request.url))
        yield page
    assert page_errors == []
    assert all(url.startswith(("http://127.0.0.1:", "data:")) for url in requested_urls)


def dispatch_file_drop(page, file_name, content):
    page.evaluate(
        """([name, bytes]) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
            document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }""",
        [file_name, list(content)],
    )


def focus_element_by_keyboard(page, selector, key="Tab"):
    for _ in range(40):
        if page.locator(f"{selector}:focus").count():
            return
        page.keyboard.press(key)
    pytest.fail(f"40 presses of {key} did not focus {selector}")


def expect_images_loaded(images):
    for image in images.all():
        expect(image).to_have_js_property("naturalWidth", 64)


def test_page_uploads_asks_searches_and_deletes_by_keyboard(page, sevit_export, tmp_path):
    video_path = write_textured_video(tmp_path / "a.mp4")
    question = f"{QUESTIONS[0]} {HTML_MARKUP}"
    expected_answer = vidray.ask(video_path, question, model=sevit_export)
    with run_local_service(
        model=sevit_export, use_socket=True, library=tmp_path / "library"
    ) as client:
        page.goto(client.url)
        expect(page.get_by_text("No videos yet.")).to_be_visible()

        with client.backend.indexer.block_calls():
            dispatch_file_drop(page, f"{HTML_MARKUP}.mp4", video_path.read_bytes())
            expect(page.locator("#videos progress")).to_be_visible()
            expect(page.locator("#question")).to_be_disabled()
        expect(page.locator("#question")).to_be_enabled()
        expect(page.locator("#title")).to_have_text(f"{HTML_MARKUP}.mp4")

        focus_element_by_keyboard(page, "#videos button")
        page.keyboard.press("Enter")
        page.keyboard.insert_text(question)
        with client.backend.generator.block_calls():
            page.keyboard.press("Enter")
            expect(page.locator(".pending")).to_be_visible()
        expect(page.locator(".answer")).to_have_text(expected_answer.text)
        expect(page.locator(".question")).to_have_text(question)
        expect(page.locator(".evidence button")).to_have_count(3)
        expect_images_loaded(page.locator(".evidence img"))
        expect(page.locator("#curve")).to_have_attribute("d", re.compile(r"^M[^L]*(L[^L]*){6}$"))

        focus_element_by_keyboard(page, ".evidence button:nth-child(2)")
        page.keyboard.press("Enter")
        player, evidence_seconds = page.locator("#player"), expected_answer.evidence[1].seconds
        expect(player).to_have_js_property("videoWidth", 64)
        assert player.evaluate("video => video.currentTime") == pytest.approx(
            evidence_seconds, abs=0.01
        )
        focus_element_by_keyboard(page, "#timeline", "Shift+Tab")
        page.keyboard.press("Home")
        page.keyboard.press("ArrowRight")
        assert player.evaluate("video => video.currentTime") == pytest.approx(1, abs=0.01)

        focus_element_by_keyboard(page, "#search-text", "Shift+Tab")
        page.keyboard.insert_text("a red screen")
        page.keyboard.press("Enter")
        expect(page.locator("#hits .name")).to_have_text([f"{HTML_MARKUP}.mp4"])
        focus_element_by_keyboard(page, "#hits button")
        page.keyboard.press("Enter")
        [hit] = client.search_videos("a red screen")
        expect(page.locator("#now")).to_have_text(f"0:0{hit['seconds']:.1f}")

        focus_element_by_keyboard(page, "#delete")
        page.keyboard.press("Enter")
        focus_element_by_keyboard(page, "#confirm .danger")
        page.keyboard.press("Enter")
        expect(page.locator("#welcome")).to_be_visible()
        expect(page.locator("#hits li")).to_have_count(0)
        assert client.get_searchable_ids() == set()
        assert page.title() == "vidray"
        assert page.locator("img[src=x]").count() == 0


def test_page_handles_api_key_errors_and_unplayable_format(
    page, sevit_export, tmp_path, monkeypatch
):
    monkeypatch.setenv("VIDRAY_API_KEY", "right")
    with run_local_service(
        model=sevit_export, use_socket=True, library=tmp_path / "library", max_upload_mb=1
    ) as client:
        page.goto(client.url)
        for api_key, expected_prompt in (("wrong", "needs its API key"), ("right", "key is wrong")):
            expect(page.get_by_text(expected_prompt)).to_be_visible()
            page.get_by_label("API key", exact=True).fill(api_key)
            page.keyboard.press("Enter")
        expect(page.get_by_text("No videos yet.")).to_be_visible()

        large_file = {"name": "large.mp4", "mimeType": "video/mp4", "buffer": bytes(2**21)}
        page.locator("#file").set_input_files(large_file)
        expect(page.get_by_role("alert")).to_contain_text("over the limit of 1 MB")
        dispatch_file_drop(page, "notes.txt", b"only words")
        expect(page.locator("#video-state")).to_contain_text("not a video")

        with page.expect_file_chooser() as file_chooser:
            page.locator("#choose").press("Enter")
        file_chooser.value.set_files(write_textured_video(tmp_path / "old.avi", codec="mpeg4"))
        expect(page.locator("#still")).to_be_visible()
        expect_images_loaded(page.locator("#still"))
        page.locator("#question").fill("? " * 900)
        page.keyboard.press("Enter")
        expect(page.locator(".answer.error")).to_contain_text("Shorten it")
    expect(page.locator("#library-state")).to_contain_text("cannot be reached")


def test_cross_site_page_is_rejected_and_docs_load_locally(page, sevit_export, tmp_path):
    with (
        run_local_service(
            model=sevit_export, use_socket=True, library=tmp_path / "library"
        ) as client,
        run_web_server() as foreign_server,
    ):
        video_id = client.add_video(write_textured_video(tmp_path / "a.mp4"))
        foreign_server.routes["/"] = [create_response(b"<p>Another site", content_type="text/html")]
        page.goto(foreign_server.get_url("/"))
        can_load_frame = page.evaluate(
            """async ([url, video]) => {
                const body = new FormData();
                body.append("file", new File(["x"], "planted.mp4"));
                await fetch(`${url}/v1/videos`, { method: "POST", mode: "no-cors", body })
                    .catch(() => {});
                const image = Object.assign(new Image(), { src: `${url}/v1/frames/${video}` });
                return image.decode().then(() => true, () => false);
            }""",
            [client.url, video_id],
        )
        assert not can_load_frame
        assert client.get_metric("vidray_request_seconds_count", status="403") == 2
        assert client.request_json("GET", "/v1/videos")["total"] == 1

        page.goto(f"{client.url}/docs")
        expect(page.get_by_text("Chat Completions")).to_be_visible()


def test_page_hides_upload_controls_without_uploads(page, sevit_export, clip_directory, tmp_path):
    video_path = write_textured_video(tmp_path / "a.mp4")
    store_location = create_indexed_store(tmp_path / "store", {"a": video_path}, clip_directory)
    with run_local_service(
        model=sevit_export, use_socket=True, store=store_location, uploads=False
    ) as client:
        page.goto(client.url)
        expect(page.locator("#videos li")).to_have_count(1)
        expect(page.get_by_text("Add a video").filter(visible=True)).to_have_count(0)
        dispatch_file_drop(page, "a.mp4", video_path.read_bytes())
        page.locator("#videos button").click()
        expect(page.locator("#question")).to_be_enabled()
        expect(page.locator("#notice")).to_be_hidden()
